"""Cards on paper: preparing a table for one compiles its kernels, and nothing runs."""

import struct

import pytest

from tilewise.compute.backend import Buffer
from tilewise.compute.cuda import nvrtc
from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.compiler import compile_code
from tilewise.errors import BackendUnavailableError

H100 = Card("H100", (9, 0), 132, 227 << 10, 228 << 10, 50 << 20)
H200 = Card("H200", (9, 0), 132, 227 << 10, 228 << 10, 60 << 20, 2, 4.81e12)
H20 = Card("NVIDIA H20", (9, 0), 78, 227 << 10, 228 << 10, 60 << 20, 2, 4e12)
B200 = Card("B200", (10, 0), 148, 227 << 10, 228 << 10, 126 << 20, 2, 7.7e12)
A100 = Card("A100", (8, 0), 108, 163 << 10, 164 << 10, 40 << 20, 2, 1.94e12)
L40S = Card("L40S", (8, 9), 142, 99 << 10, 100 << 10, 96 << 20, 64, 0.86e12)
T4 = Card("T4", (7, 5), 40, 64 << 10, 64 << 10, 4 << 20, 32, 0.32e12)
CARDS = (H100, A100, T4)


def require_nvrtc():
    try:
        nvrtc.version()
    except BackendUnavailableError as error:
        pytest.skip(str(error))


class OfflineGpu:
    """Records the variants that are asked for and launched, and checks each launch's arguments."""

    stream = 0

    def __init__(self, card=H100, compiles=True):
        if compiles:
            require_nvrtc()
        self.card, self.compiles = card, compiles
        self.codes, self.launched, self.arguments = set(), [], []

    def upload(self, data):
        return Buffer(data, 1 << 20, data.nbytes)

    def launcher(self, code, grid, signature):
        assert 0 < grid.threads <= 1024 and grid.shared <= self.card.shared_per_block
        if self.compiles and code not in self.codes:
            assert code.entry.encode() in compile_code(code, self.card)
        self.codes.add(code)

        def launch(*arguments):
            struct.pack("".join(signature), *arguments)
            self.launched.append(code)
            self.arguments.append(arguments)

        return launch
