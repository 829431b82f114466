"""How much of a product's traffic hides behind its arithmetic, on a slow link.

    python tests/hosts.py --delay 1 --rate 100 mpiexec -n 2 python -m benchmarks.overlap

The same plan runs three ways: whole, with its kernels left out, and with its messages left out.
The hidden share is 1 if the whole takes as long as the longer part, and 0 if as long as both.
"""

import argparse
from unittest import mock

import tilewise as tw
from benchmarks.ranks import cases, check, operands, slowest


def main() -> None:
    from mpi4py import MPI

    from tilewise.comm import messages

    parser = argparse.ArgumentParser(prog="python -m benchmarks.overlap", description=__doc__)
    parser.add_argument("--scale", type=float, default=0.25, help="of a matrix's side")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--case", choices=cases(1), action="append")
    arguments, comm = parser.parse_args(), MPI.COMM_WORLD
    tw.configure(comm=comm, threads=1)
    rows = ["| Case | Method | Arithmetic | Traffic | Both | Hidden |", "|---|---|--:|--:|--:|--:|"]
    for name in arguments.case or cases(1):
        case = cases(arguments.scale)[name]
        (a, b), c, transfers = operands(case), tw.Array(), []

        def product(case=case, a=a, b=b, c=c):
            tw.einsum(case.subscripts, a, b, out=c)

        def note(_, transfer, *buffers, transfers=transfers):
            transfers.append(transfer)
            return messages._UnderWay([], lambda: None)

        def exchange(transfers=transfers):
            sent, received = ([m for t in transfers for m in getattr(t, way)] for way in _WAYS)
            requests = [comm.Irecv(bytearray(m.nbytes), m.peer) for m in received]
            MPI.Request.Waitall(requests + [comm.Isend(bytes(m.nbytes), m.peer) for m in sent])

        product(), product()
        times = []
        for _ in range(arguments.repeats):
            transfers.clear()
            with mock.patch.object(messages.Networked, "_start", note):
                arithmetic = slowest(comm, product)
            times.append((arithmetic, slowest(comm, exchange), slowest(comm, product)))
        check(case, a, b, c)
        arithmetic, traffic, both = map(min, zip(*times, strict=True))
        hidden = (arithmetic + traffic - both) / min(arithmetic, traffic)
        method = tw.explain(case.subscripts, a, b, out=c).splitlines()[1].strip()
        seconds = " | ".join(f"{t:.3f} s" for t in (arithmetic, traffic, both))
        rows.append(f"| {name} | {method} | {seconds} | {hidden:.2f} |")
    if comm.rank == 0:
        print(*rows, sep="\n")


_WAYS = ("sends", "receives")

if __name__ == "__main__":
    main()
