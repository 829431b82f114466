"""An array as facts fit for JSON, apart from its stored boxes and their values."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewise.arrays.array import Array, holding
from tilewise.dtypes import DType, as_dtype
from tilewise.errors import FileError, InvalidError
from tilewise.runtime.tensor import Tensor
from tilewise.storage.compressed.storage import Compressed
from tilewise.storage.diagonal import Diagonal
from tilewise.storage.nested.storage import Nested
from tilewise.storage.symmetric.storage import Symmetric
from tilewise.structure.axis import Axis, Tiling, arrows_of, as_shape, cuts_of, with_arrows
from tilewise.structure.layout import Layout, dense_layout, sparse_layout
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import Ints
from tilewise.structure.rule import Rule, checked_rule, obeying

Facts: TypeAlias = dict[str, Any]

_STORAGES = {storage.kind: storage for storage in (Compressed, Diagonal, Nested, Symmetric)}


class Part(NamedTuple):
    """A plain tensor, and the packed layout in which it is written."""

    tensor: Tensor
    layout: Layout
    since: int = 1  # the earliest format that can hold its array


def version_for(parts: Iterable[Part]) -> int:
    return max((part.since for part in parts), default=1)


def described(array: Array, parts: list[Part]) -> Facts:
    """The array's plain tensors are added to ``parts``, and go by their numbers there."""
    if array._is_empty:
        return {"kind": "empty"}
    facts: Facts = {"screening_error": array.screening_error}
    if (storage := array._storage) is not None:
        own, arrays = storage.saved()
        inner = {name: described(holding(part), parts) for name, part in arrays.items()}
        parts[-1] = parts[-1]._replace(since=max(parts[-1].since, storage.since))
        return {"kind": storage.kind, **facts, "facts": own, "arrays": inner}
    tensor = array._contents()
    tiling, rule = tensor.layout.tiling, tensor.layout.rule
    if tensor.layout.sparse:
        layout = sparse_layout(tiling, tensor.layout.blocks.pattern, rule)
    else:
        layout = dense_layout(tiling)
    is_new = any(axis.fermionic or arrows_of(axis) for axis in tiling)
    parts.append(Part(tensor, layout, 2 if is_new else 1))
    return {
        "kind": "sparse" if layout.sparse else "dense",
        **facts,
        "part": len(parts) - 1,
        "dtype": tensor.dtype.name,
        "axes": [_axis_facts(axis) for axis in tiling],
        "rule": rule and {"signs": rule.signs, "total": rule.total},
        "cuts": [cuts.tolist() for cuts in layout.blocks.pattern.cuts],
    }


class Source(NamedTuple):
    """Where the parts come from."""

    boxes: Callable[[int], Ints]
    tensor: Callable[[int, Layout, DType], Tensor]


def rebuilt(facts: Mapping[str, Any], source: Source) -> Array:
    kind = facts["kind"]
    if kind == "empty":
        return Array()
    if kind in ("dense", "sparse"):
        layout = _layout(facts, source.boxes(int(facts["part"])))
        tensor = source.tensor(int(facts["part"]), layout, _dtype(facts["dtype"]))
        return holding(tensor, float(facts["screening_error"]))
    tensors = {name: rebuilt(inner, source)._contents() for name, inner in facts["arrays"].items()}
    storage = _STORAGES[kind].restored(facts["facts"], tensors)
    return holding(storage, float(facts["screening_error"]))


@contextmanager
def distrusted(source: object) -> Iterator[None]:
    """Report facts that make no sense as damage to their source."""
    try:
        yield
    except FileError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        detail = error if isinstance(error, InvalidError) else repr(error)
        raise FileError(f"{source} is damaged: {detail}") from error


def _axis_facts(axis: Axis) -> Facts:
    spaces = {name: [run.start, run.stop] for name, run in axis.spaces.items()}
    facts = {"sizes": axis.sizes, "spaces": spaces, "group": axis.group, "charges": axis.charges}
    rare = {"fermionic": axis.fermionic, "arrows": arrows_of(axis)}
    return facts | {name: value for name, value in rare.items() if value}


def _axis(facts: Mapping[str, Any]) -> Axis:
    axis = Axis(
        facts["sizes"],
        spaces={name: range(*run) for name, run in facts["spaces"].items()},
        charges=facts["charges"],
        group=facts["group"],
        fermionic=facts.get("fermionic", False),
    )
    return with_arrows(axis, Rule(facts.get("arrows", ())).signs)


def _dtype(name: Any) -> DType:
    if not str(name).isalnum():
        raise InvalidError(f"{name!r} is not the name of a type")
    return as_dtype(str(name))


def _layout(facts: Mapping[str, Any], boxes: Ints) -> Layout:
    tiling = tuple(map(_axis, facts["axes"]))
    as_shape([axis.extent for axis in tiling])
    if facts["kind"] == "dense":
        return dense_layout(tiling)
    pattern = _pattern(tiling, [np.array(cuts, np.int64) for cuts in facts["cuts"]], boxes)
    rule = facts["rule"] and checked_rule(Rule(**facts["rule"]), tiling)
    if rule and not obeying(rule, tiling, pattern)[1].all():
        raise InvalidError("it stores tiles that its rule forbids")
    layout = sparse_layout(tiling, pattern, rule or None)
    if not layout.blocks.pattern.is_same(pattern):
        raise InvalidError("its boxes are not sorted, or not as large as they can be")
    return layout


def _pattern(tiling: Tiling, cuts: list[Ints], boxes: Ints) -> Pattern:
    for axis, own in zip(tiling, cuts, strict=True):
        spans_axis = own[0] == 0 and own[-1] == axis.extent and (np.diff(own) > 0).all()
        if own.ndim != 1 or not spans_axis or not np.isin(own, cuts_of(axis)).all():
            raise InvalidError("its boxes do not follow its tiles")
    pattern = Pattern(tuple(range(len(tiling))), tuple(cuts), boxes)
    if boxes.shape[1:] != (len(tiling),) or not ((boxes >= 0) & (boxes < pattern.grid)).all():
        raise InvalidError("its boxes lie outside it")
    if len(pattern.project(pattern.indices)[0]) != len(pattern):
        raise InvalidError("it lists a box twice")
    return pattern
