"""From a file in ``kernels/`` and its macros, or a user's source, to cached machine code."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib.resources import files
from typing import NamedTuple

from tilewise.compute.cache import cached
from tilewise.compute.cuda import nvrtc
from tilewise.compute.cuda.card import Card
from tilewise.compute.once import Once
from tilewise.dtypes import DType
from tilewise.errors import InvalidError

_OPTIONS = (
    *("--std=c++17", "--device-as-default-execution-space"),
    *("--prec-div=true", "--prec-sqrt=true", "--ftz=false", "--fmad=true"),
)
# The options of ours that an option of the caller's replaces, besides its namesake.
_REPLACES = {
    "arch": ("gpu-architecture",),
    "default-device": ("device-as-default-execution-space",),
    "use_fast_math": ("prec-div", "prec-sqrt", "ftz", "fmad"),
}
_compiled: Once[tuple[str, tuple[str, ...]], bytes] = Once()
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


@cache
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


def compile_codes(codes: Sequence[Code], card: Card) -> list[bytes]:
    """As ``compile_code``, on a thread for each."""
    if len(codes) < 2:
        return [compile_code(code, card) for code in codes]
    with ThreadPoolExecutor(thread_name_prefix="tilewise-compile") as pool:
        return list(pool.map(partial(compile_code, card=card), codes))


def compile_source(source: str, options: Sequence[str] = (), *, architecture: str) -> bytes:
    """Compile CUDA C++ to machine code. This needs NVRTC, but no card and no driver.

    A ``CompileError`` holds the compiler's log.

    Args:
        source: CUDA C++.
        options: Options for NVRTC, as in ``function``.
        architecture: The kind of card, such as ``"sm_90a"``.

    Examples:
        >>> tw.compute.cuda.compile_source("__global__ void f() {}", architecture="sm_90a")[1:4]
        b'ELF'
    """
    full = full_options(options, architecture)
    if not isinstance(source, str) or "\0" in source:
        raise InvalidError("a kernel's source must be text with no NUL character in it")

    def build() -> bytes:
        return nvrtc.compile_cubin("source", source, {}, full)

    # Included files are not in the key, and may change between processes.
    if re.search(r"#\s*include", source) or any("include" in option for option in full):
        return _compiled.get((source, full), build)
    key = repr((nvrtc.identity(), full, source))
    return _compiled.get((source, full), lambda: cached("cuda", key, build))


def full_options(options: Sequence[str], architecture: str) -> tuple[str, ...]:
    """Ours, less those that the caller's override, and then the caller's."""
    if not isinstance(options, list | tuple) or not all(
        isinstance(option, str) and "\0" not in option for option in options
    ):
        raise InvalidError(f'options are a list of strings, as ["--fmad=false"], not {options!r}')
    given = {_name_of(option) for option in options}
    given |= {ours for name in given for ours in _REPLACES.get(name, ())}
    ours = (*_OPTIONS, f"--gpu-architecture={architecture}")
    return (*(option for option in ours if _name_of(option) not in given), *options)


def _name_of(option: str) -> str:
    return re.split(r"[=\s]", option.strip().lstrip("-"))[0]


@cache
def _with_includes(file: str) -> dict[str, str]:
    texts: dict[str, str] = {}
    pending = [file]
    while pending:
        if (name := pending.pop()) not in texts:
            texts[name] = (files(__package__) / "kernels" / name).read_text(encoding="utf-8")
            pending += _INCLUDE.findall(texts[name])
    return texts
