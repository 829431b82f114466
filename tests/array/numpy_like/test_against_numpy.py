"""The same line of NumPy on its arrays and on ours: dense, tiled, sparse, empty and of rank 0."""

import os

import pytest

from numpy_cases import CASES, check_case

SCALE = float(os.environ.get("TILEWISE_TEST_SCALE", "1"))


@pytest.mark.parametrize("case", CASES)
def test_on_the_reference(case):
    for seed in range(round(8 * SCALE)):
        check_case(case, seed, "reference")


@pytest.mark.parametrize("seed", range(round(30 * SCALE)))
def test_on_compiled_kernels(tuned_device, seed):
    check_case(CASES[seed * 37 % len(CASES)], seed, tuned_device)
