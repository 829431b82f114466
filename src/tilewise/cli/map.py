"""``tilewise map``."""

import argparse
import os
import sys
import time
from contextlib import nullcontext
from dataclasses import asdict

import tilewise as tw
import tilewise.logic as logic
from tilewise.cli.flags import add_device_flags
from tilewise.cli.streams import print_json
from tilewise.disk import as_path, require_writable
from tilewise.errors import printable
from tilewise.logic.mapping.files import is_stream

_SHOWN_STEPS = 15  # at each end of a long critical path


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.description = (
        "Map a circuit's logic for delay, recover area under the required times, "
        "and report the area, the delay and the critical path."
    )
    command.epilog = "Exit status: 0 on success, 2 for bad input or device."
    add = command.add_argument
    add("circuit", metavar="CIRCUIT", help="an AIGER file, ASCII or binary")
    add("--library", metavar="CELLS.genlib", required=True, help="the cells to map to")
    add("--output", metavar="OUT.blif", help="write the mapped circuit here")
    add_device_flags(command)
    add("--json", action="store_true", help="print the results as JSON")


def run(arguments: argparse.Namespace) -> int:
    began = time.perf_counter()
    device = tw.compute.get_backend(arguments.device).device
    if arguments.output is not None:
        _check_output(arguments.output, [arguments.circuit, arguments.library])
    threads = nullcontext() if arguments.threads is None else tw.options(threads=arguments.threads)
    with threads:
        library = logic.read_genlib(arguments.library)
        mapping = logic.map_circuit(logic.read_aiger(arguments.circuit), library, device=device)
    if arguments.output is not None:
        mapping.write_blif(arguments.output)
    seconds = time.perf_counter() - began
    if arguments.json:
        totals = {"area": mapping.area, "delay": mapping.delay, "cells": mapping.cells}
        totals["latches"] = mapping.latches
        path = [asdict(step) for step in mapping.critical_path]
        print_json({**totals, "seconds": seconds, "device": device, "critical_path": path})
    else:
        print(_summary(mapping, f"{seconds:.3g} s on {device}"))
    return 0


def _check_output(output: str, inputs: list[str]) -> None:
    """Before the work is done."""
    path = as_path(output)
    if not is_stream(path):
        require_writable(path)
    for name in inputs:
        if os.path.isfile(output) and os.path.isfile(name) and os.path.samefile(output, name):
            raise tw.InvalidError(f"the output would overwrite the input {printable(name)}")


def _summary(mapping: logic.Mapping, timing: str) -> str:
    path = mapping.critical_path
    width = max((len(step.cell or "(input)") for step in path), default=0)
    steps = [
        f"  {step.arrival:12.10g}  {step.edge}  {step.cell or '(input)':{width}}  {step.net}"
        for step in path
    ]
    if (hidden := len(steps) - 2 * _SHOWN_STEPS) > 1:
        steps[_SHOWN_STEPS:-_SHOWN_STEPS] = [f"  {'...':>12}  {hidden} more, which --json lists"]
    lines = [
        f"Area   {mapping.area:.12g}",
        f"Delay  {mapping.delay:.12g}",
        f"Cells  {mapping.cells}",
        *([f"Latches {mapping.latches}"] if mapping.latches else []),
        f"Time   {timing}",
        *(["Critical path", *steps] if steps else []),
    ]
    # Names may be in any encoding, and so may the terminal.
    encoding = sys.stdout.encoding or "utf-8"
    return "\n".join(map(printable, lines)).encode(encoding, "backslashreplace").decode(encoding)
