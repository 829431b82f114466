"""The test that a device must pass before its first use."""

import numpy as np

from tilewise.compute.backend import Backend, Settings, choose_kernel
from tilewise.compute.samples import place
from tilewise.dtypes import FLOAT32
from tilewise.errors import DeviceError
from tilewise.tables import Instruction
from tilewise.tables.build import make_map

_COUNT = 1000


def prove(backend: Backend) -> None:
    """Copy in, compile, launch and copy out ``x·x + x``, which is exact for these numbers."""
    values = np.arange(_COUNT, dtype=FLOAT32)
    program = (
        Instruction("input", FLOAT32, (0,)),
        Instruction("mul", FLOAT32, (0, 0)),
        Instruction("add", FLOAT32, (1, 0)),
    )
    table = make_map(program, np.array([[_COUNT]]), place(1), [place(1)])
    launch = choose_kernel(backend, table, Settings()).launch
    given, out = (backend.upload(x.view(np.uint8)) for x in (values, np.full_like(values, -1)))
    launch.run(out, [given], [], backend.allocate(launch.workspace))
    if not np.array_equal(backend.download(out).view(FLOAT32), values * values + values):
        raise DeviceError("its test kernel gave a wrong answer")
