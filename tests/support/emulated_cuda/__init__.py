"""A Hopper on the host: g++ builds the kernels' own source, and fibers stand for threads.

The headers here replace those that hold PTX. That checks tables, indices and the order of barriers
without a card. It says nothing of speed, nor of whether the instructions are used rightly.
"""

import ctypes
import re
import shutil
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from support.cuda_offline import H100
from tilewise.compute.backend import Buffer
from tilewise.compute.cache import cached
from tilewise.compute.cuda.compiler import _with_includes

_HERE = Path(__file__).parent
_DYNAMIC = re.compile(r"extern __shared__ (?:__align__\(\d+\) )?(\w+) (\w+)\[\];")


class EmulatedGpu:
    stream = 0

    def __init__(self, card=H100):
        if not shutil.which("g++"):
            pytest.skip("g++ is missing")
        self.card = card

    def upload(self, data):
        room = np.empty(data.nbytes + 256, np.uint8)
        memory = room[-room.ctypes.data % 256 :][: data.nbytes]
        memory[:] = data
        return Buffer(memory, memory.ctypes.data, data.nbytes)

    def download(self, buffer):
        return buffer.memory.copy()

    def synchronize(self):
        pass

    def launcher(self, code, grid, signature):
        assert grid.shared <= self.card.shared_per_block
        formats = [struct.Struct(each) for each in signature]

        def launch(*arguments):
            left, packed = list(arguments), []
            for form in formats:
                count = len(form.unpack(bytes(form.size)))
                packed.append(form.pack(*left[:count]))
                del left[:count]
            pointers = (ctypes.c_char_p * len(packed))(*packed)
            stuck = _library(code).launch(grid.blocks, grid.threads, grid.shared, pointers)
            assert not stuck, f"the threads of {code.entry} wait for each other for ever"

        return launch


@cache
def _library(code):
    files = _with_includes(code.file) | {
        path.name: path.read_text() for path in _HERE.glob("*.cuh")
    }
    files["main.cpp"] = f'#include "threads.cuh"\n{code.source}LAUNCHER({code.entry})\n'
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")

        def build():
            for name, text in files.items():
                Path(folder, name).write_text(_DYNAMIC.sub(r"\1* \2 = (\1*)shared_memory;", text))
            options = ["-std=c++17", "-shared", "-fPIC", "-w", "-U_FORTIFY_SOURCE"]
            subprocess.run(["g++", *options, "main.cpp", "-o", library], cwd=folder, check=True)
            return library.read_bytes()

        library.write_bytes(cached("emulated", repr(files), build))
        return ctypes.CDLL(str(library))
