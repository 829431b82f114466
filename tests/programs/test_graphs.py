"""On a card, small launches are replayed as graphs, with the bits of the launches one by one."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw
from tilewise.compute import Buffer
from tilewise.compute.guard import Guarded
from tilewise.compute.reference import ReferenceBackend

RNG = np.random.default_rng(0)


pytestmark = pytest.mark.usefixtures("plain_options")


class Block(Buffer):
    def part(self, start, nbytes):
        part = Block(self.memory[start : start + nbytes], self.address + start, nbytes)
        part.keeps = self
        return part


class Recording(ReferenceBackend):
    """Its graphs hold on to their buffers and scalars, as a card's do. It reuses memory."""

    def __init__(self):
        super().__init__()
        self.device, self.tape, self.replays, self._blocks = "recording", None, 0, []
        self.kernels = [replace(x, prepare=self._wrapped(x.prepare)) for x in self.kernels]

    def _wrapped(self, prepare):
        def prepared(*arguments):
            if isinstance(launch := prepare(*arguments), str):
                return launch

            def run(out, inputs, scalars, workspace):
                out, workspace, *inputs = (
                    Buffer.part(x, 0, x.nbytes) for x in (out, workspace, *inputs)
                )
                if self.tape is None:
                    return launch.run(out, inputs, scalars, workspace)
                self.tape.append(lambda: launch.run(out, inputs, scalars, workspace))

            return replace(launch, run=run)

        return prepared

    def allocate(self, nbytes):
        for entry in self._blocks:
            if entry[0]() is None and entry[1].nbytes == nbytes:
                break
        else:
            self._blocks.append(entry := [None, super().allocate(nbytes)])
        entry[0] = weakref.ref(buffer := Block(entry[1].memory, entry[1].address, nbytes))
        return buffer

    def is_lent(self, buffer):
        return False

    def can_record(self, kernel):
        return True

    def recorded(self, work):
        tape = self.tape = []
        work()
        self.tape = None

        def replay():
            self.replays += 1
            for launch in tape:
                launch()

        return replay


def chain(xp, a, b, x):
    for _ in range(4):
        a = xp.tanh(x * a @ b) + a.T
    return a, (a * a).sum()


def check_a_loop(device, size):
    fast, b = tw.jit(chain), RNG.normal(size=(size, size)) / size
    A, B = tw.zeros(b.shape, device=device), tw.asarray(b, device=device)
    values, firsts = RNG.normal(size=(3, size, size)), {}
    for n in range(24):
        a, x = values[n % 3], 1.0 + n // 12
        A[...] = a
        found = [result.to_numpy() for result in fast(tw, A, B, x)]
        for ours, theirs, first in zip(
            found, chain(np, a, b, x), firsts.setdefault((n % 3, x), found), strict=True
        ):
            assert_allclose(ours, theirs, rtol=1e-9, atol=1e-9)
            assert_array_equal(ours, first)


@pytest.mark.one_process("it counts one process's kernels, tiles or bytes")
def test_graphs_follow_addresses_and_numbers(monkeypatch):
    backend = Recording()
    for name in ("is_lent", "can_record", "recorded"):  # which are no part of the public protocol
        monkeypatch.setattr(Guarded, name, getattr(backend, name), raising=False)
    tw.compute.register(backend.device, lambda _: backend)
    check_a_loop(backend.device, 4)
    assert backend.replays >= 20


@pytest.mark.parametrize("size", [6, 700])
def test_on_a_card(cuda, size, monkeypatch):
    from tilewise.compute.cuda.graph import Graph

    launches, launch = [], Graph.launch
    monkeypatch.setattr(Graph, "launch", lambda *given: launches.append(launch(*given)))
    check_a_loop("cuda", size)
    assert size > 6 or len(launches) >= 12


def test_products_by_cublas_stand_between_graphs(cuda):
    def function(a, b):
        for _ in range(2):
            for _ in range(4):
                a = a / (a * a).sum() + b.T
            a = a @ b
        return a

    a, b = RNG.normal(size=(2, 40, 40))
    fast, A, B = tw.jit(function), tw.asarray(a, device="cuda"), tw.asarray(b, device="cuda")
    with tw.options(kernels={"cuda": ["cublas gemm"]}):
        assert "cublas gemm" in fast.explain(A, B).kernels
        for _ in range(6):
            assert_allclose(fast(A, B).to_numpy(), function(a, b), atol=1e-9)
