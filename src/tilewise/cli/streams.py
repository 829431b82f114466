"""Writing to the standard streams, whose readers may have gone away."""

import json
import os
import sys
from typing import Any, TextIO

# Set on all ranks but the first.
muted = False


def tell(message: str) -> None:
    """Print a line on stderr. A calculation outlives the reader of its progress."""
    if muted or sys.stderr is None:
        return
    try:
        print(message, file=sys.stderr, flush=True)
    except OSError:
        discard(sys.stderr)


def discard(stream: TextIO) -> None:
    """Send the rest of a broken stream nowhere, or Python would complain of it on exit."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, stream.fileno())
    os.close(nowhere)


def print_json(value: dict[str, Any]) -> None:
    print(json.dumps(value, indent=2))
