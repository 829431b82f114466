import pytest

from support.ranks import run_marked

FILES = [
    *(f"tests/api/test_{name}.py" for name in ("shaping", "foreach")),
    *(f"tests/storage/test_{name}.py" for name in ("diagonal", "generated", "nested")),
]


@pytest.mark.slow
def test_the_same_results_on_two_ranks():
    run_marked(2, *FILES)
