"""Dense and block-sparse tiled tensor algebra, on CPUs, GPUs and clusters."""

import typing as _typing

from tilewise.errors import (
    BackendUnavailableError,
    CancelledError,
    CompileError,
    DeviceError,
    Error,
    InvalidError,
    TooLargeError,
)

__version__ = "0.1.0"

__all__ = [
    "Array",
    "Axis",
    "BackendUnavailableError",
    "Builder",
    "CancelledError",
    "CompileError",
    "DeviceError",
    "Error",
    "Expression",
    "FileError",
    "InvalidError",
    "Rule",
    "TooLargeError",
    "asarray",
    "broadcast_to",
    "compute",
    "configure",
    "diagonal_array",
    "einsum",
    "explain",
    "eye",
    "foreach",
    "foreach_inplace",
    "from_function",
    "from_tiles",
    "full",
    "fuse_axes",
    "generated",
    "get_options",
    "inner_shapes",
    "load",
    "map_indexed",
    "nested",
    "ones",
    "options",
    "prefetch",
    "profile",
    "random",
    "save",
    "split_axis",
    "spy",
    "synchronize",
    "transpose",
    "world",
    "zeros",
]

# All else is loaded on first use, so that a command pays only for what it needs.
_MODULES = ("chem", "compute", "linalg", "logic", "solvers", "sparse", "testing", "torch")
_NAMES = {
    "array.array": "Array",
    "array.asarray": "asarray",
    "array.assemble": "from_function from_tiles",
    "array.builder": "Builder",
    "array.creation": "eye full ones zeros",
    "array.diagonal": "diagonal_array",
    "array.einsum": "einsum explain",
    "array.expression": "Expression",
    "array.files.format": "FileError",
    "array.files.load": "load",
    "array.files.save": "save",
    "array.foreach": "foreach foreach_inplace map_indexed",
    "array.generated": "generated",
    "array.local": "world",
    "array.nested": "inner_shapes nested",
    "array.numpy_like.random": "random",
    "array.prefetch": "prefetch",
    "array.shaping": "broadcast_to fuse_axes split_axis transpose",
    "array.spy": "spy",
    "compute.selection": "synchronize",
    "runtime.options": "configure get_options options",
    "runtime.profile": "profile",
    "structure.axis": "Axis",
    "structure.rule": "Rule",
}

# NumPy's functions are not in ``__all__``, since some would shadow Python's own.
# Type checkers must not see ``__getattr__``, or they would accept any name.
if _typing.TYPE_CHECKING:
    from tilewise import compute
    from tilewise.array.array import Array
    from tilewise.array.asarray import asarray
    from tilewise.array.assemble import from_function, from_tiles
    from tilewise.array.builder import Builder
    from tilewise.array.creation import eye, full, ones, zeros
    from tilewise.array.diagonal import diagonal_array
    from tilewise.array.einsum import einsum, explain
    from tilewise.array.expression import Expression
    from tilewise.array.files.format import FileError
    from tilewise.array.files.load import load
    from tilewise.array.files.save import save
    from tilewise.array.foreach import foreach, foreach_inplace, map_indexed
    from tilewise.array.generated import generated
    from tilewise.array.local import world
    from tilewise.array.nested import inner_shapes, nested
    from tilewise.array.numpy_like.namespace import *  # noqa: F403
    from tilewise.array.numpy_like.random import random
    from tilewise.array.prefetch import prefetch
    from tilewise.array.shaping import broadcast_to, fuse_axes, split_axis, transpose
    from tilewise.array.spy import spy
    from tilewise.compute.selection import synchronize
    from tilewise.runtime.options import configure, get_options, options
    from tilewise.runtime.profile import profile
    from tilewise.structure.axis import Axis
    from tilewise.structure.rule import Rule
else:

    def _numpy_like():
        from tilewise.array.numpy_like import namespace

        return {name: x for name, x in vars(namespace).items() if not name.startswith("_")}

    def __dir__():
        return sorted({*__all__, "__version__", *_numpy_like()})

    def __getattr__(name):
        from importlib import import_module

        if name in (*_MODULES, "array"):
            return import_module(f"tilewise.{name}")
        for module, names in _NAMES.items():
            if name in names.split():
                return globals().setdefault(
                    name, getattr(import_module(f"tilewise.{module}"), name)
                )
        if not name.startswith("_") and (function := _numpy_like().get(name)):
            return globals().setdefault(name, function)
        raise AttributeError(f"module 'tilewise' has no attribute {name!r}")
