"""Fixtures that run a test on every back end; those that cannot be used here skip visibly."""

import pytest

from tilewise.compute.selection import get_backend
from tilewise.errors import BackendUnavailableError


def usable(name):
    try:
        get_backend(name)
    except BackendUnavailableError as error:
        pytest.skip(str(error))
    return name


@pytest.fixture(params=["reference", "cpu", "cuda"])
def device(request):
    return usable(request.param)


@pytest.fixture(params=["cpu", "cuda"])
def tuned_device(request):
    return usable(request.param)


@pytest.fixture
def cuda():
    return usable("cuda")
