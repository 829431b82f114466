"""Hash-consing: equal graphs are one object, so comparing or hashing a graph costs nothing."""

from typing import Any
from weakref import WeakValueDictionary

_instances: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


class Interned(type):
    """Makes a frozen dataclass return its living instance with the same fields, if there is one.

    An instance that ``is_bound`` to layouts serves a single plan, so it is not looked up.
    """

    def __call__(cls, *args: Any, **keywords: Any) -> Any:
        new = super().__call__(*args, **keywords)
        return new if new.is_bound else _instances.setdefault((cls, *vars(new).values()), new)
