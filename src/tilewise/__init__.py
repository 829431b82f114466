"""Dense and block-sparse tiled tensor algebra, on CPUs, GPUs and clusters."""

import typing as _typing

from tilewise import _partners
from tilewise import lineage as _lineage  # noqa: F401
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
    "checkpoint",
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
    "grad",
    "inner_shapes",
    "jit",
    "jvp",
    "linear",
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
    "stop_gradient",
    "synchronize",
    "transpose",
    "value_and_grad",
    "vjp",
    "world",
    "zeros",
]

# All else is loaded on first use, so that a command pays only for what it needs.
_MODULES = (
    "array_api",
    "chem",
    "compute",
    "linalg",
    "logic",
    "solvers",
    "sparse",
    "testing",
    "torch",
)
_NAMES = {
    "api": "Array Expression",
    "api.asarray": "asarray",
    "api.assemble": "from_function from_tiles",
    "api.builder": "Builder",
    "api.creation": "eye full ones zeros",
    "api.diagonal": "diagonal_array",
    "api.einsum": "einsum explain",
    "api.files.load": "load",
    "api.files.save": "save",
    "api.foreach": "foreach foreach_inplace map_indexed",
    "api.generated": "generated",
    "tensors.local": "world",
    "api.nested": "inner_shapes nested",
    "api.numpy_like.random": "random",
    "api.prefetch": "prefetch",
    "api.shaping": "fuse_axes split_axis",
    "api.spy": "spy",
    "autodiff.transforms": "checkpoint grad jvp linear stop_gradient value_and_grad vjp",
    "compute.selection": "synchronize",
    "programs.jit": "jit",
    "runtime.options": "configure get_options options",
    "runtime.profile": "profile",
    "structure.axis": "Axis",
    "structure.rule": "Rule",
}

# NumPy's functions are not in ``__all__``, since some would shadow Python's own.
# Type checkers must not see ``__getattr__``, or they would accept any name.
if _typing.TYPE_CHECKING:
    from tilewise import array_api as array_api
    from tilewise import chem as chem
    from tilewise import compute as compute
    from tilewise import linalg as linalg
    from tilewise import logic as logic
    from tilewise import solvers as solvers
    from tilewise import sparse as sparse
    from tilewise import testing as testing
    from tilewise.api.asarray import asarray
    from tilewise.api.assemble import from_function, from_tiles
    from tilewise.api.builder import Builder
    from tilewise.api.creation import eye, full, ones, zeros
    from tilewise.api.diagonal import diagonal_array
    from tilewise.api.einsum import einsum, explain
    from tilewise.api.files.load import load
    from tilewise.api.files.save import save
    from tilewise.api.foreach import foreach, foreach_inplace, map_indexed
    from tilewise.api.generated import generated
    from tilewise.api.nested import inner_shapes, nested
    from tilewise.api.numpy_like.axes import broadcast_to, transpose
    from tilewise.api.numpy_like.namespace import *  # noqa: F403
    from tilewise.api.numpy_like.random import random
    from tilewise.api.prefetch import prefetch
    from tilewise.api.shaping import fuse_axes, split_axis
    from tilewise.api.spy import spy
    from tilewise.arrays.array import Array
    from tilewise.arrays.expression import Expression
    from tilewise.autodiff.transforms import (
        checkpoint,
        grad,
        jvp,
        linear,
        stop_gradient,
        value_and_grad,
        vjp,
    )
    from tilewise.compute.selection import synchronize
    from tilewise.programs.jit import jit
    from tilewise.runtime.options import configure, get_options, options
    from tilewise.runtime.profile import profile
    from tilewise.structure.axis import Axis
    from tilewise.structure.rule import Rule
    from tilewise.tensors.local import world
else:

    def _numpy_like():
        from tilewise.api.numpy_like import namespace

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
        if not isinstance(found, type) and name != "einsum" and module != "autodiff.transforms":
            from tilewise.arrays.calls import guarded

            found = guarded(found)
            # Pickles name a function by these, so they must be the ones that will last.
            found.__module__, found.__name__, found.__qualname__ = __name__, name, name
        return globals().setdefault(name, found)


_partners.introduce()
