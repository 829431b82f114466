"""``tilewise ccsd``."""

import argparse
import re
from contextlib import nullcontext

import tilewise as tw
from tilewise import chem
from tilewise.chem.determinant import listed
from tilewise.chem.driver import failure
from tilewise.chem.manifolds import KINDS
from tilewise.chem.ranks import require_same
from tilewise.chem.request import request_of
from tilewise.cli.flags import add_device_flags, count, number, positive
from tilewise.cli.progress import follow
from tilewise.cli.ranks import read_on_first_rank
from tilewise.cli.sharing import require_same_file
from tilewise.cli.streams import print_json, tell
from tilewise.disk import as_path, require_writable
from tilewise.errors import printable

_EV = 27.211386246


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.description = (
        "MP2, CCSD, (T) and EOM-CCSD. Progress goes to stderr, results to stdout. "
        "Under mpiexec, the calculation spreads over the ranks."
    )
    command.epilog = "Exit status: 0 on success, 1 if not converged, 2 for bad input or device."
    command.set_defaults(method="ccsd")
    add = command.add_argument
    add("file", metavar="FILE", help="an FCIDUMP file, plain or gzipped")
    add("--triples", action="store_true", help="add the (T) correction")
    add("--roots", metavar="N", type=count, default=0, help="find the N lowest states by EOM-CCSD")
    add(
        "--states",
        choices=KINDS,
        default="singlet",
        help="their kind: singlet (the default) or triplet for a closed shell; for any reference, "
        "ee (excited), sf (spin-flipped), ip (ionised) or ea (with an electron attached)",
    )
    frozen = command.add_mutually_exclusive_group().add_argument
    frozen("--frozen", metavar="N", type=count, default=0, help="freeze the N lowest orbitals")
    frozen(
        "--frozen-orbitals",
        metavar="1,20-24",
        type=_occupied,
        help="freeze these orbitals, occupied or virtual; written as for --occupied",
    )
    add(
        "--natural-cutoff",
        metavar="X",
        type=number,
        help="drop the virtual natural orbitals that hold fewer than X electrons",
    )
    add(
        "--occupied",
        metavar="1,2,5",
        type=_occupied,
        help="the occupied orbitals, from 1; ranges such as 1-4 work, and 1-5/1-4 gives alpha and "
        "beta apart (default: found from FILE)",
    )
    add_device_flags(command)
    add("--checkpoint", metavar="PATH", help="save progress here, and resume from it if it exists")
    add(
        "--max-iterations",
        metavar="N",
        type=positive,
        default=100,
        help="give up after N iterations of one stage (default: %(default)s)",
    )
    add("--level-shift", metavar="X", type=number, default=0.0, help="add X hartree to the gaps")
    add("--damping", metavar="X", type=number, default=0.0, help="keep this share of each iterate")
    add("--diis-size", metavar="N", type=positive, default=8, help="the steps that DIIS combines")
    add("--json", action="store_true", help="print the results as JSON")


def _occupied(text: str) -> list[int] | list[list[int]]:
    alpha, slash, beta = text.partition("/")
    return [_orbitals(alpha), _orbitals(beta) if beta else []] if slash else _orbitals(alpha)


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
    # Each rank may have a device and threads of its own.
    shared = {
        name: x for name, x in vars(arguments).items() if name not in ("run", "device", "threads")
    }
    require_same(
        {
            "FILE" if name == "file" else f"--{name}".replace("_", "-"): x
            for name, x in shared.items()
        }
    )
    require_same_file(arguments.file)
    # What is unusable is refused before a long file is read.
    tw.zeros((), device=arguments.device)
    request_of(arguments.method, arguments.triples, arguments.roots, arguments.states, False, ())
    if arguments.checkpoint is not None:
        require_writable(as_path(arguments.checkpoint))
    threads = nullcontext() if arguments.threads is None else tw.options(threads=arguments.threads)
    with threads, follow(f"Reading {printable(arguments.file)}") as progress:
        result = chem.cc(
            read_on_first_rank(arguments.file),
            arguments.method,
            triples=arguments.triples,
            roots=arguments.roots,
            states=arguments.states,
            checkpoint=arguments.checkpoint,
            frozen=arguments.frozen_orbitals or arguments.frozen,
            natural_cutoff=arguments.natural_cutoff,
            occupied=arguments.occupied,
            device=arguments.device,
            max_iterations=arguments.max_iterations,
            level_shift=arguments.level_shift,
            damping=arguments.damping,
            diis_size=arguments.diis_size,
            strict=False,
            progress=progress,
        )
    if arguments.json:
        print_json(result.to_dict())
    else:
        print(_summary(result))
    if result.converged:
        return 0
    cause = failure(result, f"--max-iterations {arguments.max_iterations}")
    rest = "EOM" not in result.unconverged and ("(" in result.method or arguments.roots)
    tell(f"tilewise: {cause}{'; nothing further was computed' if rest else ''}")
    return 1


def _summary(result: chem.Result) -> str:
    mark = "  NOT CONVERGED" * (result.unconverged not in ((), ("EOM",)))
    root_mark = "  NOT CONVERGED" * ("EOM" in result.unconverged)
    solved, bracket, correction = result.method.partition("(")
    energies = [
        ("Hartree-Fock energy", result.e_hf, ""),
        ("MP2 correlation", result.e_mp2, ""),
        ("CCSD correlation", None if solved == "CCSD" else result.e_ccsd, ""),
        (f"{solved} correlation", result.e_cc, mark),
        ("(T) correction", result.e_triples, ""),
        (f"{bracket}{correction} correction", result.e_correction, ""),
        ("Dropped orbitals, MP2", result.e_fno, ""),
        (f"{solved if mark else result.method} total energy", result.e_total, mark),
    ]
    for n, energy in enumerate(result.excitations):
        irrep = f"  irrep {result.excitation_irreps[n]}" if result.excitation_irreps else ""
        note = f" {energy * _EV:9.4f} eV{irrep}{root_mark}"
        energies.append((f"Excitation {n + 1}", energy, note))
    frozen = f" ({result.frozen} frozen)" if result.frozen else ""
    if not isinstance(result.frozen, int):
        frozen = f" (orbitals {listed(result.frozen)} frozen)"
    timing = f"{result.seconds_per_iteration:.3g} s each on {result.device}"
    return "\n".join(
        [
            f"{'Occupied orbitals':22}{listed(result.occupied)}{frozen}",
            f"{'Iterations':22}{result.iterations}, {timing}",
            f"{'T1 diagnostic':22}{result.t1_diagnostic:.4f}",
            *(f"{name:22}{e:17.10f} hartree{note}" for name, e, note in energies if e is not None),
        ]
    )
