"""The same checks, with every array spread."""

from pathlib import Path

import pytest

from support.ranks import run_marked


@pytest.mark.slow
def test_two_ranks():
    run_marked(2, Path(__file__).parent, cases=6)
