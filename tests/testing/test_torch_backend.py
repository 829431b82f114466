"""A quick part of the suite on the example back end, opened as its entry point says."""

import re
import textwrap
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

import tilewise as tw

EXAMPLE = Path(__file__).parents[2] / "examples" / "torch_backend"


@pytest.fixture(scope="module")
def registered():
    pytest.importorskip("torch")
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE)
        for kind, value in project["entry-points"]["tilewise.backends"].items():
            tw.compute.register(kind, EntryPoint(kind, value, "tilewise.backends").load())


needs_torch = pytest.mark.usefixtures("registered")

TestTorch = needs_torch(
    tw.testing.suite("torch", topics=["memory", "arithmetic", "functions", "statements"])
)
TestTorchSums = needs_torch(
    tw.testing.suite(
        "torch", topics=["reduce", "grouped"], dtypes=["bool", "uint16", "float32"], large=False
    )
)


@needs_torch
def test_booleans_are_declined_to_the_next_kernel():
    A = tw.ones((2, 2), bool, device="torch")
    assert "not bmm: torch.bmm has no kernel for booleans" in tw.explain("ik,kj", A, A)


@needs_torch
def test_there_is_one_device():
    with pytest.raises(tw.BackendUnavailableError, match="torch:1"):
        tw.ones(2, device="torch:1")


def test_the_manual_quotes_the_example_as_it_is():
    manual = (EXAMPLE.parents[1] / "docs" / "extending" / "backends.md").read_text("utf-8")
    source = "".join(
        p.read_text("utf-8") for p in [*EXAMPLE.glob("*.py"), EXAMPLE / "pyproject.toml"]
    )
    quotes = re.findall(r"```(?:py|toml)\n(.*?)```", manual, re.DOTALL)
    assert quotes
    for quote in quotes:
        assert quote in source or textwrap.indent(quote, "    ") in source
