"""The same checks, with every array spread."""

from pathlib import Path

import pytest

from support.ranks import run_tests


@pytest.mark.slow
def test_two_ranks():
    chosen = "chain or written or lists or broadcast or (sectors and svd) or (symmetric and -1)"
    run_tests(2, Path(__file__).parent, "-k", f"cpu and ({chosen})")
