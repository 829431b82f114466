"""``tilewise ccsd``."""

import argparse
import re
from contextlib import nullcontext

import tilewise as tw
from tilewise import chem
from tilewise.cli.flags import add_device_flags, count, positive
from tilewise.cli.progress import follow, listed
from tilewise.cli.streams import print_json, tell
from tilewise.compute.selection import get_backend


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.description = (
        "Closed-shell MP2, CCSD and (T). Progress goes to stderr, results to stdout."
    )
    command.epilog = "Exit status: 0 on success, 1 if not converged, 2 for bad input or device."
    add = command.add_argument
    add("file", metavar="FILE", help="an FCIDUMP file, plain or gzipped")
    add("--triples", action="store_true", help="add the (T) correction")
    add("--frozen", metavar="N", type=count, default=0, help="freeze the N lowest orbitals")
    add(
        "--occupied",
        metavar="1,2,5",
        type=_orbitals,
        help="the occupied orbitals, from 1; ranges such as 1-4 work (default: found from FILE)",
    )
    add_device_flags(command)
    add(
        "--max-iterations",
        metavar="N",
        type=positive,
        default=100,
        help="give up after N CCSD iterations (default: %(default)s)",
    )
    add("--json", action="store_true", help="print the results as JSON")


def _orbitals(text: str) -> list[int]:
    numbers: list[int] = []
    for item in text.replace(",", " ").split() or [""]:
        match = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", item)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not span:
            raise argparse.ArgumentTypeError(f"expected orbitals like 1,2,5 or 1-4,7, not {text!r}")
        numbers += span
    return numbers


def run(arguments: argparse.Namespace) -> int:
    get_backend(arguments.device)  # refuse an unusable device before a long file is read
    threads = nullcontext() if arguments.threads is None else tw.options(threads=arguments.threads)
    with threads, follow(f"Reading {arguments.file}") as progress:
        result = chem.ccsd(
            chem.read_fcidump(arguments.file),
            triples=arguments.triples,
            frozen=arguments.frozen,
            occupied=arguments.occupied,
            device=arguments.device,
            max_iterations=arguments.max_iterations,
            progress=progress,
        )
    if arguments.json:
        print_json(result.to_dict())
    else:
        print(_summary(result))
    if result.converged:
        return 0
    if result.iterations < arguments.max_iterations:
        cause = f"diverged after {result.iterations} iterations: the reference is a poor start"
    else:
        cause = f"did not converge within --max-iterations {result.iterations}"
    tell(f"tilewise: CCSD {cause}{'; (T) was not computed' if arguments.triples else ''}")
    return 1


def _summary(result: chem.Result) -> str:
    mark = "" if result.converged else "  NOT CONVERGED"
    energies = [
        ("Hartree-Fock energy", result.e_hf, ""),
        ("MP2 correlation", result.e_mp2, ""),
        ("CCSD correlation", result.e_ccsd, mark),
        ("(T) correction", result.e_triples, ""),
        (f"{'CCSD' if result.e_triples is None else 'CCSD(T)'} total energy", result.e_total, mark),
    ]
    frozen = f" ({result.frozen} frozen)" if result.frozen else ""
    timing = f"{result.seconds_per_iteration:.3g} s each on {result.device}"
    return "\n".join(
        [
            f"{'Occupied orbitals':22}{listed(result.occupied)}{frozen}",
            f"{'Iterations':22}{result.iterations}, {timing}",
            *(f"{name:22}{e:17.10f} hartree{note}" for name, e, note in energies if e is not None),
        ]
    )
