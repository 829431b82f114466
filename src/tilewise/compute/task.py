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
    """What a task's implementation is given when it is opened.

    Attributes:
        device: The device that was chosen.
        precision: The name of the precision that was chosen.

    Examples:
        >>> opener = tw.compute.Implementation(lambda problem, context: context.precision)
        >>> task = tw.compute.Task("report", {"exact": "no rounding"}, {"cpu": opener})
        >>> with task.open(None) as handle, handle.use() as state:
        ...     print(state)
        exact
    """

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
    """How one kind of device runs a ``Task``.

    Args:
        open: The function ``open(problem, context)``, which returns the state that stays on the
            device. That may be any object.
        precisions: The names of the precisions that it has; by default all of the task's.

    Examples:
        >>> on_cpu = tw.compute.Implementation(lambda values, context: np.array(values), ["exact"])
    """

    open: Callable[[_Problem, Context], _State]
    precisions: Sequence[str] | None = None


@dataclass(frozen=True, eq=False)
class Task(Generic[_Problem, _State]):
    """An operation other than tensor algebra, with an implementation for each kind of device.

    Args:
        name: The name by which messages call it.
        precisions: For each precision's name, what it promises. The first is the default.
        implementations: An ``Implementation`` for each kind of device, such as ``"cpu"`` and
            ``"cuda"``.
        validate: A function that raises an error if a problem is unfit, before any device is
            touched.

    Examples:
        >>> on_cpu = tw.compute.Implementation(lambda values, context: np.array(values))
        >>> task = tw.compute.Task("total", {"exact": "no rounding"}, {"cpu": on_cpu})
        >>> with task.open([1, 2]) as handle, handle.use() as state:
        ...     print(state.sum())
        3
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
        """Put a problem on a device, and return its ``Handle``.

        If that device has no implementation in that precision, the result is an
        ``UnsupportedError``, and no other device is tried.

        Args:
            problem: What the implementation's ``open`` gets.
            device: The device; by default the ``device`` option decides.
            precision: The name of a precision; by default the task's first.
            cancel: A token that stops the work.
        """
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
    """A task that is open on one problem. Its data stays on the device until it is closed.

    Attributes:
        device: The device that holds the data.
        precision: The name of the precision that was chosen.

    Examples:
        >>> on_cpu = tw.compute.Implementation(lambda values, context: np.array(values))
        >>> with tw.compute.Task("hold", {"exact": ""}, {"cpu": on_cpu}).open([1]) as handle:
        ...     handle.device
        'cpu'
        >>> handle.closed
        True
    """

    def __init__(self, name: str, backend: Backend, context: Context, state: _State) -> None:
        self.device, self.precision = context.device, context.precision
        self._name, self._backend, self._context = name, backend, context
        self._state = [state]  # emptied by closing
        self._lock = threading.RLock()

    @property
    def closed(self) -> bool:
        """Whether ``close`` has been called."""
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
