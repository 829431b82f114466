"""``tilewise cc``."""

import argparse

from tilewise.cli import ccsd

run = ccsd.run


def add_arguments(command: argparse.ArgumentParser) -> None:
    ccsd.add_arguments(command)
    command.description = f"Coupled cluster of any order, beside {command.description}"
    command.add_argument(
        "--method",
        metavar="NAME",
        default="ccsd",
        help="ccd, ccsd (the default), ccsd(t), cc2, cc3, ccsdt, ccsdt(q), ccsdtq or ccsdtqp",
    )
