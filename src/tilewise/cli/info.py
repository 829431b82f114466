"""``tilewise info``."""

import argparse
import platform
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np

import tilewise as tw
from tilewise.cli.streams import print_json


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.description = "Show the version, and each device or why it cannot be used."
    command.add_argument("--json", action="store_true", help="print the facts as JSON")


def run(arguments: argparse.Namespace) -> int:
    facts = {
        "version": tw.__version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "threads": tw.get_options()["threads"],
    }
    devices = list(_devices())
    if arguments.json:
        print_json({**facts, "devices": devices})
        return 0
    _print_facts(facts, indent="")
    for device in devices:
        name, usable = device.pop("device"), device.pop("usable")
        print(f"\n{name}: {'usable' if usable else 'not usable'}")
        _print_facts(device, indent="  ")
    return 0


def _devices() -> Iterator[dict[str, Any]]:
    yield _describe("cpu")
    for kind in ("cuda", "hip"):
        for ordinal in count():
            card = _describe(f"{kind}:{ordinal}" if ordinal else kind)
            if card["usable"] or ordinal == 0:
                yield card
            if not card["usable"]:
                break


def _describe(device: str) -> dict[str, Any]:
    try:
        return {"device": device, "usable": True, **tw.compute.get_backend(device).describe()}
    except tw.Error as error:
        return {"device": device, "usable": False, "reason": str(error)}


def _print_facts(facts: dict[str, Any], indent: str) -> None:
    width = max(map(len, facts), default=0) + 2
    for key, value in facts.items():
        print(f"{indent}{key.replace('_', ' '):{width}}{_plain(value)}")


def _plain(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_plain(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return "; ".join(map(_plain, value))
    return "none" if value is None else str(value)
