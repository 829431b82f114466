"""A kernel variant as one text, since CuPy passes no headers to the compiler."""

import re
from functools import cache
from importlib.resources import files

from tilewise.compute.cuda.compiler import Code

_INCLUDE = re.compile(r'^#include "([^"]+)"$', re.MULTILINE)


def whole_source(code: Code) -> str:
    return _expanded(code.source)


def _expanded(text: str) -> str:
    return _INCLUDE.sub(lambda found: _guarded(found[1]), text)


@cache
def _guarded(name: str) -> str:
    text = (files("tilewise.compute.cuda") / "kernels" / name).read_text(encoding="utf-8")
    guard = f"INCLUDED_{name.replace('.', '_')}"
    return (
        f"#ifndef {guard}\n#define {guard}\n{_expanded(text.replace('#pragma once', ''))}\n#endif"
    )
