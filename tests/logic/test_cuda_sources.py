"""The CUDA kernels compile at the ends of their ranges, which needs no card."""

import pytest

from cuda_offline import require_nvrtc
from tilewise.compute import cuda
from tilewise.logic.cuda_site import options_of, source_of
from tilewise.logic.cuts.task import cut_kernel
from tilewise.logic.timing.resident import timing_kernel


@pytest.mark.parametrize(
    ("kernel", "architecture"),
    [
        (cut_kernel(1, 2), "sm_90a"),
        (cut_kernel(16, 6), "sm_75"),
        (timing_kernel(1, "float32"), "sm_75"),
        (timing_kernel(64, "float64"), "sm_90a"),
    ],
)
def test_compiles(kernel, architecture):
    require_nvrtc()
    options = options_of(kernel.macros)
    code = cuda.compile_source(source_of(kernel.file), options, architecture=architecture)
    assert kernel.entry.encode() in code
