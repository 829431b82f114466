"""The same line of NumPy on its arrays and on ours: of every kind and type, empty and of rank 0."""

import pytest

from support.numpy_cases import CASES, check_case
from support.scale import SCALE


@pytest.mark.parametrize("case", CASES)
def test_on_the_reference(case):
    for seed in range(7 * SCALE):
        check_case(case, seed, "reference", any_kind=seed % 7 > 3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30 * SCALE))
def test_on_compiled_kernels(tuned_device, seed):
    check_case(CASES[seed * 37 % len(CASES)], seed, tuned_device, seed % 3 == 0)
