"""NVRTC through ctypes, so that kernels compile with neither a card nor CuPy."""

import ctypes
import os
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from tilewise.errors import BackendUnavailableError, CompileError


@cache
def _library() -> ctypes.CDLL:
    try:
        path = Path(_locate())
        # NVRTC opens its companion by name alone, and some releases do not look beside themselves.
        for companion in path.parent.glob("libnvrtc-builtins.so.*.*"):
            ctypes.CDLL(str(companion))
        library = ctypes.CDLL(str(path))
    except (OSError, RuntimeError) as error:
        raise BackendUnavailableError(
            "the CUDA compiler library NVRTC is missing; it comes with "
            "`pip install 'cupy-cuda13x[ctk]>=14'` (or cupy-cuda12x, for an older driver or a V100)"
        ) from error
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def _locate() -> str:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib  # CuPy's own search, installed with it
    except ImportError:
        for folder in sys.path:
            for path in sorted(Path(folder).glob("nvidia/*/lib/libnvrtc.so.*")):
                return str(path)
        raise FileNotFoundError("libnvrtc") from None
    return str(load_nvidia_dynamic_lib("nvrtc").abs_path)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise CompileError(f"{name} failed: {_library().nvrtcGetErrorString(status).decode()}")


@cache
def version() -> str:
    """The compiler's release; raises ``BackendUnavailableError`` if there is no compiler."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


@cache
def identity() -> str:
    """Tells compilers apart. NVRTC reports no patch level, so the file's size stands in for it."""
    return f"{version()} {os.path.getsize(_library()._name)}"


def compile_cubin(
    name: str, source: str, headers: Mapping[str, str], options: Sequence[str]
) -> bytes:
    """Machine code for ``source``, which may include ``headers`` and nothing else."""
    program = ctypes.c_void_p()
    _call(
        "nvrtcCreateProgram",
        ctypes.byref(program),
        source.encode(),
        name.encode(),
        len(headers),
        _strings(list(headers.values())),
        _strings(list(headers)),
    )
    try:
        if _library().nvrtcCompileProgram(program, len(options), _strings(options)):
            log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise CompileError(f"{name} did not compile with {' '.join(options)}:\n{log}")
        return _output(program, "CUBIN")
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))


def _strings(texts: Sequence[str]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def _output(program: ctypes.c_void_p, kind: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{kind}Size", program, ctypes.byref(size))
    output = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{kind}", program, output)
    return output.raw
