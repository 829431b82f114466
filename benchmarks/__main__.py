"""Run benchmark tables, and print them as Markdown beside their targets."""

import argparse
import importlib
import os
import re
import shlex
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import report
from benchmarks.results import Results, Row

TABLES = {
    "gemm": "dense",
    "ladder": "dense",
    "tccg": "dense",
    "bmk": "dense",
    "random": "unseen",
    "matvec": "unseen",
    "matmul": "unseen",
    "gates": "unseen",
    "half": "unseen",
    "sparse": "sparse",
    "csr": "compressed",
    "permutation": "streaming",
    "vector": "streaming",
    "indexing": "numpy_like",
    "namespace": "numpy_like",
    "overhead": "costs",
    "memory": "costs",
    "planning": "costs",
    "startup": "costs",
}
TYPES = ("float64", "float32", "complex128", "complex64", "bfloat16", "float16")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "tables",
        nargs="+",
        choices=[*TABLES, "all"],
        metavar="TABLE",
        help=", ".join([*TABLES, "all"]),
    )
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--threads", type=positive, default=usable_cores(), help="for every contestant")
    add("--dtype", choices=TYPES, action="append", help="instead of each table's own; repeatable")
    add("--cases", type=re.compile, default="", help='a regex to find in "SECTION: CASE"')
    add("--repeats", type=positive, help="timed rounds; 2 on the CPU and 3 on a GPU by default")
    add("--shrink", type=positive, default=1, help="divide operand sizes by this, for a dry run")
    add("--seed", type=int, default=0, help="of the tables random, matmul, gates and half")
    add("--count", type=positive, default=24, help="cases that those draw, in each type")
    add("--precompile", action="store_true", help="build contractions' kernels first, on all cores")
    add("--json", type=Path, metavar="FILE", help="save the results here after every case")
    return parser.parse_args()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def give_peers_their_best(threads: int) -> None:
    """Set what the libraries read as they load, so before any of them is imported."""
    os.environ.pop("OPENBLAS_CORETYPE", None)
    for library in ("OMP", "OPENBLAS", "MKL", "BLIS", "TBLIS"):
        os.environ[f"{library}_NUM_THREADS"] = str(threads)
    # Idle workers spin for 2²³ cycles: enough to bridge two calls, and soon over for the next turn.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "23")
    # Huge pages for PyTorch's large arrays, as NumPy's have.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists() and {"AuthenticAMD", "avx512f"} <= set(cpuinfo.read_text().split()):
        os.environ.setdefault("BLIS_ARCH_TYPE", "skx")


def run_case(table, case, machine) -> Row:
    """Measure one case; whatever goes wrong in it is recorded and stops no other."""
    row = Row(table, case.section, case.name, case.dtype, case.aims)
    start = time.perf_counter()
    try:
        case.measure(row)
    except Exception as error:
        traceback.print_exc(limit=-4)
        row.failures["tilewise"] = report.describe_error(error)
    machine.make_room()
    print(f"[{time.perf_counter() - start:5.2f} s] {report.one_line(row)}", file=sys.stderr)
    return row


def main() -> int:
    arguments = parse_arguments()
    give_peers_their_best(arguments.threads)
    try:
        from benchmarks.machine import Machine

        machine = Machine(arguments)
    except (ImportError, RuntimeError) as error:
        print(f"cannot run the benchmarks: {error}", file=sys.stderr)
        return 2
    results = Results(shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]]), machine.describe())
    for table, module in TABLES.items():
        if table not in arguments.tables and "all" not in arguments.tables:
            continue
        listed = getattr(importlib.import_module(f"benchmarks.{module}"), table)(machine)
        cases = [case for case in listed if arguments.cases.search(f"{case.section}: {case.name}")]
        if arguments.precompile:
            # What fails here fails again in its case, which reports it.
            with ThreadPoolExecutor(usable_cores()) as pool:
                for case in cases:
                    if case.precompile:
                        pool.submit(case.precompile)
        for case in cases:
            results.rows.append(run_case(table, case, machine))
            if arguments.json:
                results.save(arguments.json)
    if not results.rows:
        print("no case matches these tables, --dtype and --cases", file=sys.stderr)
        return 2
    print(report.markdown(results))
    return int(any("tilewise" in row.failures for row in results.rows))


if __name__ == "__main__":
    sys.exit(main())
