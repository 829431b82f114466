"""Fixtures that run a test on every back end; those that cannot be used here skip visibly."""

from collections import Counter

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


def pytest_terminal_summary(terminalreporter):
    """One line for each reason to skip; pytest's own list has one for each test."""
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{reason} ({count} tests)")
