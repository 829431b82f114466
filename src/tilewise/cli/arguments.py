"""The list of commands. Each is a module of its name, with ``add_arguments`` and ``run``."""

import argparse
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

import tilewise as tw

_COMMANDS = {
    "ccsd": "coupled-cluster energies and excitations from an FCIDUMP file",
    "cc": "the same for a method of any order, such as CCSDT",
    "map": "map an AIGER circuit to the cells of a genlib library",
    "info": "show devices, BLAS, threads and vector width",
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation in someone's script would break when a flag is added.
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise tw.InvalidError(f"{message} (see '{self.prog} --help')")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="tilewise", description="Tiled tensor algebra on CPUs and GPUs.")
    parser.add_argument("--version", action="version", version=f"tilewise {tw.__version__}")
    names = f"{{{','.join(_COMMANDS)}}}"
    commands = parser.add_subparsers(title="commands", metavar=names, required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        if name in argv:  # no command waits for the imports of another
            module = import_module(f"tilewise.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser.parse_args(argv)
