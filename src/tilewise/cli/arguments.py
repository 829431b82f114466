"""The commands and their options."""

import argparse
import re
from typing import NoReturn

import tilewise as tw
from tilewise.cli import ccsd, info


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"tilewise: error: {message} (see '{self.prog} --help')\n")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tilewise", description="Tiled tensor algebra on CPUs and GPUs.")
    parser.add_argument("--version", action="version", version=f"tilewise {tw.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="{ccsd,info}", required=True)

    command = commands.add_parser(
        "ccsd",
        help="MP2, CCSD and (T) energies from an FCIDUMP file",
        description="Closed-shell MP2, CCSD and (T). Progress goes to stderr, results to stdout.",
        epilog="Exit status: 0 on success, 1 if not converged, 2 for bad input or device.",
    )
    command.set_defaults(run=ccsd.run)
    add = command.add_argument
    add("file", metavar="FILE", help="an FCIDUMP file, plain or gzipped")
    add("--triples", action="store_true", help="add the (T) correction")
    add("--frozen", metavar="N", type=_count, default=0, help="freeze the N lowest orbitals")
    add(
        "--occupied",
        metavar="1,2,5",
        type=_orbitals,
        help="the occupied orbitals, from 1; ranges such as 1-4 work (default: found from FILE)",
    )
    add("--device", metavar="D", default="cpu", help="cpu (the default), cuda, cuda:N or gpu")
    add("--threads", metavar="N", type=_positive, help="CPU threads (default: the usable cores)")
    add(
        "--max-iterations",
        metavar="N",
        type=_positive,
        default=100,
        help="give up after N CCSD iterations (default: %(default)s)",
    )
    add("--json", action="store_true", help="print the results as JSON")

    command = commands.add_parser(
        "info",
        help="show devices, BLAS, threads and vector width",
        description="Show the version, and each device or why it cannot be used.",
    )
    command.set_defaults(run=info.run)
    command.add_argument("--json", action="store_true", help="print the facts as JSON")
    return parser


def _count(text: str, least: int = 0) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < least:
        raise argparse.ArgumentTypeError(f"expected a whole number from {least} up, not {text!r}")
    return int(text)


def _positive(text: str) -> int:
    return _count(text, least=1)


def _orbitals(text: str) -> list[int]:
    numbers: list[int] = []
    for item in text.replace(",", " ").split() or [""]:
        match = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", item)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not span:
            raise argparse.ArgumentTypeError(f"expected orbitals like 1,2,5 or 1-4,7, not {text!r}")
        numbers += span
    return numbers
