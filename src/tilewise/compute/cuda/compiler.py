"""From a file in ``kernels/`` and its macros to machine code, cached on disk."""

import re
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from tilewise.compute.cache import cached
from tilewise.compute.cuda import nvrtc
from tilewise.compute.cuda.card import Card
from tilewise.dtypes import DType

_OPTIONS = (
    *("--std=c++17", "--device-as-default-execution-space"),
    *("--prec-div=true", "--prec-sqrt=true", "--ftz=false", "--fmad=true"),
)
_INCLUDE = re.compile(r'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)


class Code(NamedTuple):
    """One variant of a kernel: a file, an ``extern "C"`` function in it, and its macros."""

    file: str
    entry: str
    macros: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, file: str, entry: str, **macros: str | int) -> "Code":
        texts = {k: v if isinstance(v, str) else str(int(v)) for k, v in macros.items()}
        return cls(file, entry, tuple(sorted(texts.items())))

    @property
    def source(self) -> str:
        defines = "".join(f"#define {name} {value}\n" for name, value in self.macros)
        return f'{defines}#include "{self.file}"\n'


def c_type(dtype: DType) -> str:
    """An element type's name in ``types.cuh``, which follows NumPy's."""
    return dtype.name


def compile_code(code: Code, card: Card) -> bytes:
    """A cubin for ``card``; raises ``CompileError`` with the compiler's log."""
    source, headers = code.source, _with_includes(code.file)
    options = (*_OPTIONS, f"--gpu-architecture={card.architecture}")
    key = repr((nvrtc.identity(), options, source, headers))
    name = f"variant of {code.file}"
    return cached("cuda", key, lambda: nvrtc.compile_cubin(name, source, headers, options))


@cache
def _with_includes(file: str) -> dict[str, str]:
    texts: dict[str, str] = {}
    pending = [file]
    while pending:
        if (name := pending.pop()) not in texts:
            texts[name] = (files(__package__) / "kernels" / name).read_text(encoding="utf-8")
            pending += _INCLUDE.findall(texts[name])
    return texts
