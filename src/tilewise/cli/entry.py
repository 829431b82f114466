"""Run a command, and turn whatever stops it into one message and an exit status."""

import sys
import warnings
from collections.abc import Sequence

from tilewise.cli.arguments import parse
from tilewise.cli.streams import discard, tell
from tilewise.errors import Error

_BAD_INPUT = 2
# As a shell reports a process that the signal ended.
_INTERRUPTED = 130
_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line ``argv``, by default the process's, and return its exit status."""
    if sys.stdout is None:
        tell("tilewise: error: standard output is closed")
        return _BAD_INPUT
    try:
        status = _run(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except KeyboardInterrupt:
        tell("tilewise: interrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        discard(sys.stdout)
        return _BROKEN_PIPE
    except Error as error:
        return _fail(str(error))
    except MemoryError as error:
        return _fail(f"out of memory: {error}" if str(error) else "out of memory")
    except OSError as error:
        try:
            sys.stdout.flush()
        except OSError:
            discard(sys.stdout)
            return _fail(f"cannot write the results: {error.strerror}")
        return _fail(str(error))
    return status


def _run(argv: Sequence[str]) -> int:
    if list(argv[:1]) not in (["ccsd"], ["cc"]):
        return _parse_and_run(argv)
    from tilewise.cli.ranks import spread_if_launched

    # Before the arguments are parsed, so that help and complaints are printed once.
    with spread_if_launched():
        return _parse_and_run(argv)


def _parse_and_run(argv: Sequence[str]) -> int:
    try:
        arguments = parse(argv)
    except SystemExit as stop:  # argparse has printed its help or the version
        return int(stop.code or 0)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: tell(f"tilewise: warning: {message}")
        return int(arguments.run(arguments))


def _fail(message: str) -> int:
    tell(f"tilewise: error: {message}")
    return _BAD_INPUT
