"""Every kind of array meets every other, as operand and as target, with NumPy as the oracle."""

import os

import pytest

from mixed_steps import Scene

SCALE = int(os.environ.get("TILEWISE_TEST_SCALE", "1"))


@pytest.mark.parametrize("batch", range(4 * SCALE))
def test_random_steps_on_arrays_of_mixed_kinds(device, batch, tmp_path):
    # The other back ends compile kernels for most steps.
    count = 30 if device == "reference" else 2
    for seed in range(batch * count, (batch + 1) * count):
        Scene(seed, device, tmp_path).run(steps=8)
