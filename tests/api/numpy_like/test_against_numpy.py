"""The same line of NumPy on its arrays and on ours: of every kind and type, empty and of rank 0."""

import pytest

from support.numpy_cases import CASES, check_case
from support.scale import SCALE

WHOLE = pytest.mark.one_process("pickle never gathers an array")


def marked(value, case):
    return pytest.param(value, marks=[WHOLE] * ("pickle" in case))


def case_of(seed):
    return CASES[seed * 37 % len(CASES)]


@pytest.mark.parametrize("case", [marked(case, case) for case in CASES])
def test_on_the_reference(case):
    for seed in range(7 * SCALE):
        check_case(case, seed, "reference", any_kind=seed % 7 > 3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [marked(seed, case_of(seed)) for seed in range(30 * SCALE)])
def test_on_compiled_kernels(tuned_device, seed):
    check_case(case_of(seed), seed, tuned_device, seed % 3 == 0)
