"""The examples in docstrings run as they are printed, with ``tw`` and ``np`` already imported."""

import ast
import doctest
import re
from pathlib import Path

import numpy as np
import pytest

import tilewise as tw

ROOT = Path(__file__).parents[1]
SOURCE = Path(tw.__file__).parent
OPTIONAL = {"cupy", "matplotlib", "mpi4py", "pyscf", "torch"}
# These compile many kernels, which the tests of their packages then find in the cache.
SLOW = (
    "chem.driver",
    "chem.dropin",
    "logic.cuts.task",
    "logic.mapping.mapper",
    "logic.timing.task",
)
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def docstrings(node, name):
    """The name, first line and text of each docstring, read from the source without importing."""
    if text := ast.get_docstring(node):
        yield name, node.body[0].lineno - 1, text
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef):
            yield from docstrings(child, f"{name}.{child.name}")


def examples():
    for path in sorted(SOURCE.rglob("*.py")):
        if ">>>" in (source := path.read_text("utf-8")):
            module = ".".join(path.relative_to(SOURCE).with_suffix("").parts)
            for name, line, text in docstrings(ast.parse(source), module):
                example = doctest.DocTestParser().get_doctest(text, {}, name, str(path), line)
                if example.examples:
                    marks = [pytest.mark.slow] if name.startswith(SLOW) else []
                    # --gpu-only selects tests by their names.
                    suffix = "-cuda" if re.search(">>>.*cuda", text) else ""
                    yield pytest.param(example, id=name + suffix, marks=marks)


class Runner(doctest.DocTestRunner):
    """Skips an example at the line that needs a missing package or device."""

    def report_unexpected_exception(self, out, test, example, exc_info):
        error = exc_info[1]
        is_missing = isinstance(error, ModuleNotFoundError) and error.name in OPTIONAL
        if is_missing or isinstance(error, tw.BackendUnavailableError):
            pytest.skip(str(error))
        super().report_unexpected_exception(out, test, example, exc_info)


@pytest.mark.parametrize("example", list(examples()))
def test_the_example_runs(example, tmp_path, monkeypatch):
    # An example may write files, and may read those under examples/ as from the project's root.
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    example.globs = {"__name__": "__main__", "np": np, "tw": tw}
    options, report = tw.get_options(), []
    try:
        outcome = Runner(verbose=False, optionflags=FLAGS).run(example, out=report.append)
    finally:
        tw.configure(**options)
    if outcome.failed:
        pytest.fail("".join(report), pytrace=False)
