"""Introduces ``tw.Array`` to the libraries that must be told of a type of array.

None of them has entry points, and importing them here would cost every program their start-up.
So each is told when it is imported, or at once if it already is.
"""

import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_ADAPTERS = {"autoray": "for_autoray", "dask.array": "for_dask", "einops": "for_einops"}


def introduce() -> None:
    sys.meta_path.insert(0, _Watcher())
    for name in _ADAPTERS:
        if name in sys.modules:
            _adapt(name)


def _adapt(name: str) -> None:
    if name not in _ADAPTERS:
        return
    try:
        import_module(f"{__name__}.{_ADAPTERS[name]}")
    except (ImportError, AttributeError, TypeError) as error:
        # A program that does not use the two together must still be able to import both.
        message = f"this version of {name} cannot work on tilewise's arrays: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


class _Watcher:
    """Finds those libraries as Python would, and adapts each once it has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _ADAPTERS else None
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        run = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            run(module)
            _adapt(module.__name__)

        loader.exec_module = exec_module
        return spec
