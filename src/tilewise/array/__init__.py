"""The public array, its constructors and its expressions."""

import sys
from types import ModuleType
from typing import Any


class _Callable(ModuleType):
    """This package has the name of NumPy's constructor, which habit and autoray both call."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        from tilewise.array.asarray import asarray

        return asarray(*arguments, **options)


sys.modules[__name__].__class__ = _Callable
