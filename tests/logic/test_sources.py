"""The CUDA kernels compile without a card, and the package imports only what is public."""

import ast
import sys
from pathlib import Path

import pytest

import tilewise as tw
from support.cuda_offline import require_nvrtc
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


def test_imports_only_numpy_and_the_public_interface():
    public = {"tilewise": tw.__all__, "tilewise.compute": [*tw.compute.__all__, "cuda"]}
    # These know nothing of arrays or devices.
    plumbing = ("tilewise.disk", "tilewise.errors", "tilewise.text")
    for path in Path(tw.__file__).parent.glob("logic/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                module = getattr(node, "module", alias.name)
                assert (
                    module.partition(".")[0] in {"numpy", *sys.stdlib_module_names}
                    or module.startswith(("tilewise.logic", *plumbing))
                    or alias.name in public.get(module, ())
                ), f"{path.name} imports {alias.name} from {module}"
