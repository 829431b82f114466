"""How much of a product's traffic hides behind its arithmetic, on a slow link.

    python tests/hosts.py --delay 1 --rate 100 mpiexec -n 2 python -m benchmarks.overlap

A plan runs three ways: whole, without its messages, and as its messages alone, all sent at once.
The hidden share is 1 if the whole takes as long as the longer part, and 0 if as long as both.
With --gflops, kernels sleep for as long as they would take at that rate, so ranks need no cores.
"""

import argparse
import time
from unittest import mock

import tilewise as tw
from benchmarks.ranks import Case, cases, check, method_of, operands, slowest
from tilewise.compute.backend import Kernel, Launch

PIECE = 2**18


def sleep_in_kernels(gflops: float) -> None:
    from tilewise.comm.messages import Networked

    def prepare(table, _):
        return Launch(lambda *_: time.sleep(table.flops / gflops / 1e9))

    def with_sleep(self, *arguments, plain=Networked.__init__):
        plain(self, *arguments)
        *_, start, wait = self.kernels
        self.kernels = (start, wait, Kernel("sleep", object, prepare))

    Networked.__init__ = with_sleep


def measure(comm, case: Case, repeats: int, checked: bool) -> str:
    from tilewise.comm import messages

    (a, b), c, transfers = operands(case), tw.Array(), []

    def product():
        tw.einsum(case.subscripts, a, b, out=c)

    def withhold(_, transfer, *buffers):
        transfers.append(transfer)
        return messages._UnderWay([], lambda: None)

    def exchange():
        # In small pieces, which fill the link best.
        def pieces(way):
            every = (message for transfer in transfers for message in getattr(transfer, way))
            return [(m.peer, min(PIECE, n)) for m in every for n in range(m.nbytes, 0, -PIECE)]

        requests = [comm.Isend(bytes(n), peer) for peer, n in pieces("sends")]
        requests += [comm.Irecv(bytearray(n), peer) for peer, n in pieces("receives")]
        messages.wait(requests, True, True)

    product(), product()
    times = []
    for _ in range(repeats):
        transfers.clear()
        with mock.patch.object(messages.Networked, "_start", withhold):
            arithmetic = slowest(comm, product)
        times.append((arithmetic, slowest(comm, exchange), slowest(comm, product)))
    if checked:
        check(case, a, b, c)
    arithmetic, traffic, both = map(min, zip(*times, strict=True))
    hidden = (arithmetic + traffic - both) / min(arithmetic, traffic)
    method = method_of(tw.explain(case.subscripts, a, b, out=c))
    return f"{method} | {arithmetic:.2f} s | {traffic:.2f} s | {both:.2f} s | {hidden:.2f}"


def main() -> None:
    from mpi4py import MPI

    parser = argparse.ArgumentParser(prog="python -m benchmarks.overlap", description=__doc__)
    parser.add_argument("--scale", type=float, default=0.25, help="of a matrix's side")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--case", choices=cases(1), action="append")
    parser.add_argument("--gflops", type=float, help="of a rank's imitated kernels")
    arguments, comm = parser.parse_args(), MPI.COMM_WORLD
    tw.configure(comm=comm, threads=1)
    if arguments.gflops:
        sleep_in_kernels(arguments.gflops)
    rows = ["| Case | Method | Arithmetic | Traffic | Both | Hidden |", "|---|---|--:|--:|--:|--:|"]
    for name in arguments.case or cases(1):
        figures = measure(
            comm, cases(arguments.scale)[name], arguments.repeats, not arguments.gflops
        )
        rows.append(f"| {name} | {figures} |")
    if comm.rank == 0:
        print(*rows, sep="\n")


if __name__ == "__main__":
    main()
