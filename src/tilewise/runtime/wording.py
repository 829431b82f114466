"""The line that ran a statement, for a profile."""

import os
import sys
from types import FrameType

# Frames in these packages only pass a statement on.
_PACKAGES = "api arrays storage tensors runtime compute sparse linalg solvers programs"
MACHINERY = (*(f"tilewise.{name}." for name in _PACKAGES.split()), "contextlib.")


def caller() -> str:
    frame: FrameType = sys._getframe(1)
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(MACHINERY):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
