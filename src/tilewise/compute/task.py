"""Tasks: operations with one implementation for each kind of device, and a stated precision."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Self, TypeVar

from tilewise.compute.backend import Backend, fault
from tilewise.compute.cancel import CancelToken
from tilewise.compute.scope import current
from tilewise.compute.selection import get_backend
from tilewise.errors import Error, InvalidError, UnsupportedError

if TYPE_CHECKING:
    from tilewise.compute.cuda import Stream

_Problem = TypeVar("_Problem")
_State = TypeVar("_State")


class Context:
    """What an implementation is given: its device, precision, threads and stream."""

    def __init__(self, backend: Backend, precision: str, cancel: CancelToken | None) -> None:
        self.device, self.precision = backend.device, precision
        self._cancel = cancel
        self._stream: Stream | None = None

    @property
    def threads(self) -> int:
        """The ``threads`` option, as it stands in the calling thread."""
        return current().threads

    @property
    def stream(self) -> "Stream":
        """The handle's own stream, on a CUDA device."""
        if self._stream is None:
            from tilewise.compute.cuda import new_stream

            self._stream = new_stream(self.device)
        return self._stream

    def check(self) -> None:
        """Raise ``CancelledError`` once the handle's or the ``cancel`` option's token says so."""
        for token in (self._cancel, current().cancel):
            if token is not None:
                token.check()

    def _synchronize(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()


@dataclass(frozen=True)
class Implementation(Generic[_Problem, _State]):
    """``open(problem, context)`` makes the resident state, in one of ``precisions``."""

    open: Callable[[_Problem, Context], _State]
    precisions: Sequence[str] | None = None  # None means all of the task's


@dataclass(frozen=True, eq=False)
class Task(Generic[_Problem, _State]):
    """An operation that several kinds of device implement.

    Parameters
    ----------
    precisions
        For each precision's name, what it promises. The first is the default.
    implementations
        By kind of device, such as ``"cpu"`` and ``"cuda"``.
    validate
        Raises if a problem is unfit, before any device is touched.
    """

    name: str
    precisions: Mapping[str, str]
    implementations: Mapping[str, Implementation[_Problem, _State]]
    validate: Callable[[_Problem], object] | None = None

    def __post_init__(self) -> None:
        if not self.precisions:
            raise InvalidError(f'task "{self.name}" must state a precision')
        for kind, implementation in self.implementations.items():
            if not isinstance(implementation, Implementation):
                raise InvalidError(
                    f'task "{self.name}" needs an Implementation for {kind}, not {implementation!r}'
                )
            for precision in implementation.precisions or ():
                self._check(precision)

    def open(
        self,
        problem: _Problem,
        device: str | None = None,
        *,
        precision: str | None = None,
        cancel: CancelToken | None = None,
    ) -> "Handle[_State]":
        """Put ``problem`` on a device, by default the ``device`` option's, and on no other."""
        precision = next(iter(self.precisions)) if precision is None else self._check(precision)
        if cancel is not None and not isinstance(cancel, CancelToken):
            raise InvalidError(f"cancel takes a tilewise.compute.CancelToken, not {cancel!r}")
        if self.validate is not None:
            self.validate(problem)
        backend = get_backend(current().device if device is None else device)
        kind = backend.device.partition(":")[0]
        chosen = self.implementations.get(kind)
        if chosen is None or precision not in (chosen.precisions or self.precisions):
            able = [
                name
                for name, other in self.implementations.items()
                if precision in (other.precisions or self.precisions)
            ]
            raise UnsupportedError(
                f'task "{self.name}" has no {precision} implementation for {kind}; '
                f"it has one for {', '.join(able) or 'no device'}"
            )
        context = Context(backend, precision, cancel)
        with _working(self.name, backend, context):
            return Handle(self.name, backend, context, chosen.open(problem, context))

    def _check(self, precision: str) -> str:
        if not isinstance(precision, str) or precision not in self.precisions:
            known = ", ".join(self.precisions)
            raise InvalidError(f'task "{self.name}" has no precision {precision!r}; it has {known}')
        return precision


class Handle(Generic[_State]):
    """A task that is open on one problem. Its data stays on the device until it is closed."""

    def __init__(self, name: str, backend: Backend, context: Context, state: _State) -> None:
        self.device, self.precision = context.device, context.precision
        self._name, self._backend, self._context = name, backend, context
        self._state = [state]  # emptied by closing
        self._lock = threading.RLock()

    @property
    def closed(self) -> bool:
        """Whether :meth:`close` has been called."""
        return not self._state

    @contextmanager
    def use(self) -> Iterator[_State]:
        """The implementation's state, for one thread at a time.

        The block ends once its queued work has, and raises that work's errors. An exception that
        is none of tilewise's becomes a ``BackendFaultError``.
        """
        with self._lock:
            if self.closed:
                raise InvalidError(f'this handle of task "{self._name}" is closed')
            with _working(self._name, self._backend, self._context):
                yield self._state[0]

    def close(self) -> None:
        """Free the resident data. Closing twice does no harm."""
        with self._lock:
            self._state.clear()
            self._context._stream = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def _working(name: str, backend: Backend, context: Context) -> Iterator[None]:
    context.check()
    try:
        yield
    except BaseException as error:
        with suppress(Error):  # the first failure is the one to report
            context._synchronize()
        if isinstance(error, Error) or not isinstance(error, Exception):
            raise
        raise fault(backend, f'task "{name}"', error) from error
    context._synchronize()
