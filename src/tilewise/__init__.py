"""Dense and block-sparse tiled tensor algebra, on CPUs, GPUs and clusters."""

import typing as _typing

from tilewise.errors import (
    BackendUnavailableError,
    CancelledError,
    CompileError,
    DeviceError,
    Error,
    FileError,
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
    "arrays.array": "Array",
    "arrays.asarray": "asarray",
    "arrays.assemble": "from_function from_tiles",
    "arrays.builder": "Builder",
    "arrays.creation": "eye full ones zeros",
    "arrays.diagonal": "diagonal_array",
    "arrays.einsum": "einsum explain",
    "arrays.expression": "Expression",
    "arrays.files.load": "load",
    "arrays.files.save": "save",
    "arrays.foreach": "foreach foreach_inplace map_indexed",
    "arrays.generated": "generated",
    "arrays.local": "world",
    "arrays.nested": "inner_shapes nested",
    "arrays.numpy_like.axes": "broadcast_to transpose",
    "arrays.numpy_like.random": "random",
    "arrays.prefetch": "prefetch",
    "arrays.shaping": "fuse_axes split_axis",
    "arrays.spy": "spy",
    "compute.selection": "synchronize",
    "runtime.options": "configure get_options options",
    "runtime.profile": "profile",
    "structure.axis": "Axis",
    "structure.rule": "Rule",
}

# NumPy's functions are not in ``__all__``, since some would shadow Python's own.
# Type checkers must not see ``__getattr__``, or they would accept any name.
if _typing.TYPE_CHECKING:
    from tilewise import chem as chem
    from tilewise import compute as compute
    from tilewise import linalg as linalg
    from tilewise import logic as logic
    from tilewise import solvers as solvers
    from tilewise import sparse as sparse
    from tilewise import testing as testing
    from tilewise.arrays.array import Array
    from tilewise.arrays.asarray import asarray
    from tilewise.arrays.assemble import from_function, from_tiles
    from tilewise.arrays.builder import Builder
    from tilewise.arrays.creation import eye, full, ones, zeros
    from tilewise.arrays.diagonal import diagonal_array
    from tilewise.arrays.einsum import einsum, explain
    from tilewise.arrays.expression import Expression
    from tilewise.arrays.files.load import load
    from tilewise.arrays.files.save import save
    from tilewise.arrays.foreach import foreach, foreach_inplace, map_indexed
    from tilewise.arrays.generated import generated
    from tilewise.arrays.local import world
    from tilewise.arrays.nested import inner_shapes, nested
    from tilewise.arrays.numpy_like.axes import broadcast_to, transpose
    from tilewise.arrays.numpy_like.namespace import *  # noqa: F403
    from tilewise.arrays.numpy_like.random import random
    from tilewise.arrays.prefetch import prefetch
    from tilewise.arrays.shaping import fuse_axes, split_axis
    from tilewise.arrays.spy import spy
    from tilewise.compute.selection import synchronize
    from tilewise.runtime.options import configure, get_options, options
    from tilewise.runtime.profile import profile
    from tilewise.structure.axis import Axis
    from tilewise.structure.rule import Rule
else:

    def _numpy_like():
        from tilewise.arrays.numpy_like import namespace

        return {name: x for name, x in vars(namespace).items() if not name.startswith("_")}

    def __dir__():
        return sorted({*__all__, "__version__", *_numpy_like()})

    def __getattr__(name):
        from importlib import import_module

        if name in _MODULES:
            return import_module(f"tilewise.{name}")
        module = next((module for module, names in _NAMES.items() if name in names.split()), None)
        if module is not None:
            found = getattr(import_module(f"tilewise.{module}"), name)
        elif name.startswith("_") or (found := _numpy_like().get(name)) is None:
            raise AttributeError(f"module 'tilewise' has no attribute {name!r}")
        # A small einsum takes so little time that even the guard would show.
        if not isinstance(found, type) and name != "einsum":
            from tilewise.arrays.calls import guarded

            found = guarded(found)
            # Pickles name a function by these, so they must be the ones that will last.
            found.__module__, found.__name__, found.__qualname__ = __name__, name, name
        return globals().setdefault(name, found)
