"""Gathers the chosen tests, on the chosen types, into a class that pytest collects."""

from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from types import FunctionType
from typing import Any

import pytest
from numpy.typing import DTypeLike

from tilewise.compute.selection import canonical_device, get_backend
from tilewise.dtypes import as_dtype, supported
from tilewise.errors import InvalidError
from tilewise.testing._choice import Types, is_large

TOPICS = (
    "memory",
    "map",
    "arithmetic",
    "functions",
    "reduce",
    "contract",
    "grouped",
    "far_addresses",
    "statements",
    "sparse",
)


def suite(
    device: str,
    *,
    topics: Iterable[str] | None = None,
    dtypes: Iterable[DTypeLike] | None = None,
    large: bool = True,
) -> type:
    """Return a class of tests for a back end, which pytest collects under any name.

    The device is opened by the first test that runs. If it is not usable, the tests fail.

    Args:
        device: The device's name.
        topics: Some of ``"memory"``, ``"map"``, ``"arithmetic"``, ``"functions"``, ``"reduce"``,
            ``"contract"``, ``"grouped"``, ``"far_addresses"``, ``"statements"`` and the optional
            ``"sparse"``; by default all.
        dtypes: The element types to test; by default all. A 16-bit float brings float32 with it,
            and a complex type the type of its parts.
        large: False leaves out the cases that are sized to cross the blocks of tuned kernels.

    Examples:
        >>> TestCpu = tw.testing.suite("cpu", topics=["memory"], dtypes=["float64"])
    """
    wanted = TOPICS if topics is None else _listed(topics, "topics")
    for topic in wanted:
        if topic not in TOPICS:
            raise InvalidError(f"unknown topic {topic!r}; the topics are {', '.join(TOPICS)}")
    chosen = supported() if dtypes is None else _listed(dtypes, "dtypes")
    types = Types(frozenset(map(as_dtype, chosen)))

    class Suite:
        __test__ = True

        @pytest.fixture
        def device(self) -> str:
            name = canonical_device(device)
            return get_backend(name).device if name == "gpu" else name

        @pytest.fixture
        def types(self) -> Types:
            return types

    for topic in wanted:
        tests = {test.__name__: staticmethod(test) for test in _tests(topic, types, large)}
        setattr(Suite, topic, type(topic, (), {"__test__": True, **tests}))
    return Suite


def _listed(given: Any, name: str) -> tuple[Any, ...]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    if not several or not (items := tuple(given)):
        raise InvalidError(f"{name} takes a list that is not empty, not {given!r}")
    return items


def _tests(topic: str, types: Types, large: bool) -> Iterator[Callable[..., None]]:
    """Copies of a topic's tests, without the parameters whose types were not chosen."""
    for name, test in vars(import_module(f"tilewise.testing._topics.{topic}")).items():
        if not name.startswith("test_") or (is_large(test) and not large):
            continue
        copy: Callable[..., None] = FunctionType(test.__code__, test.__globals__)
        for mark in getattr(test, "pytestmark", ()):
            argument, values = mark.args
            kept = types.filter(values) if argument in ("dtype", "formula", "task") else values
            if not kept:
                break
            copy = pytest.mark.parametrize(argument, kept, **mark.kwargs)(copy)
        else:
            yield copy
