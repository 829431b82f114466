"""Options that several commands share, and the types of their values."""

import argparse
import math
import re
from contextlib import suppress


def add_device_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--device", metavar="D", default="cpu", help="cpu (the default), cuda, cuda:N or gpu")
    add("--threads", metavar="N", type=positive, help="CPU threads (default: the usable cores)")


def count(text: str, least: int = 0) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < least:
        raise argparse.ArgumentTypeError(f"expected a whole number from {least} up, not {text!r}")
    return int(text)


def number(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number from 0 up, not {text!r}")


def positive(text: str) -> int:
    return count(text, least=1)
