"""Dense and block-sparse tiled tensor algebra, on CPUs and GPUs."""

import typing as _typing

from tilewise import compute
from tilewise.array.array import Array
from tilewise.array.asarray import asarray
from tilewise.array.assemble import from_function, from_tiles
from tilewise.array.creation import eye, full, ones, zeros
from tilewise.array.einsum import einsum, explain
from tilewise.array.expression import Expression
from tilewise.array.local import world
from tilewise.array.numpy_like.random import random
from tilewise.array.prefetch import prefetch
from tilewise.array.shaping import (
    broadcast_to,
    concatenate,
    fuse_axes,
    reshape,
    split_axis,
    stack,
    take,
    transpose,
)
from tilewise.compute.selection import synchronize
from tilewise.errors import (
    BackendUnavailableError,
    CancelledError,
    CompileError,
    DeviceError,
    Error,
    InvalidError,
    TooLargeError,
)
from tilewise.runtime.options import configure, get_options, options
from tilewise.runtime.profile import profile
from tilewise.structure.axis import Axis
from tilewise.structure.rule import Rule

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
    "concatenate",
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
    "reshape",
    "save",
    "split_axis",
    "spy",
    "stack",
    "synchronize",
    "take",
    "transpose",
    "world",
    "zeros",
]

# These are loaded on first use, which keeps the import quick.
_MODULES = ("chem", "linalg", "logic", "solvers", "sparse", "testing", "torch")
_LAZY = {
    "FileError": "array.files.format",
    "Builder": "array.builder",
    "diagonal_array": "array.diagonal",
    "foreach": "array.foreach",
    "foreach_inplace": "array.foreach",
    "generated": "array.generated",
    "inner_shapes": "array.nested",
    "load": "array.files.load",
    "map_indexed": "array.foreach",
    "nested": "array.nested",
    "save": "array.files.save",
    "spy": "array.spy",
}

# So are NumPy's functions, which are not in ``__all__`` since some would shadow Python's own.
# Type checkers must not see ``__getattr__``, or they would accept any name.
if _typing.TYPE_CHECKING:
    from tilewise.array.builder import Builder
    from tilewise.array.diagonal import diagonal_array
    from tilewise.array.files.format import FileError
    from tilewise.array.files.load import load
    from tilewise.array.files.save import save
    from tilewise.array.foreach import foreach, foreach_inplace, map_indexed
    from tilewise.array.generated import generated
    from tilewise.array.nested import inner_shapes, nested
    from tilewise.array.numpy_like.namespace import *  # noqa: F403
    from tilewise.array.spy import spy
else:

    def _numpy_like():
        from tilewise.array.numpy_like import namespace

        return {name: x for name, x in vars(namespace).items() if not name.startswith("_")}

    def __dir__():
        return sorted({*globals(), *_LAZY, *_numpy_like()})

    def __getattr__(name):
        from importlib import import_module

        if name in _MODULES:
            return import_module(f"tilewise.{name}")
        if name in _LAZY:
            return globals().setdefault(
                name, getattr(import_module(f"tilewise.{_LAZY[name]}"), name)
            )
        if not name.startswith("_") and (function := _numpy_like().get(name)):
            return globals().setdefault(name, function)
        raise AttributeError(f"module 'tilewise' has no attribute {name!r}")
