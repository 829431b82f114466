"""Fixtures that run a test on every back end; those that cannot be used here skip visibly."""

import itertools
import os
import signal
from collections import Counter, defaultdict

import pytest

import tilewise as tw
from support.lazy_device import lazy_device
from tilewise.api import uniform
from tilewise.compute.selection import get_backend
from tilewise.errors import BackendUnavailableError

# TILEWISE_TEST_MODE names the options under which the whole suite runs.
MODES = {
    "plain": {},
    "streams": {"streams": 3},
    "unified": {"memory": "unified"},
    "host": {"execution_space": "host"},
}
MODE = os.environ.get("TILEWISE_TEST_MODE", "plain")


def pytest_addoption(parser):
    parser.addoption("--gpu-only", action="store_true", help="run only the tests that use a GPU")
    parser.addoption("--device", help="of a test's cases for several devices, run this one's")
    parser.addoption("--cases", type=int, help="run at most so many cases of each test")


def pytest_configure(config):
    if MODE not in MODES:
        raise pytest.UsageError(f"TILEWISE_TEST_MODE is one of {', '.join(MODES)}, not {MODE!r}")
    tw.configure(**MODES[MODE])
    # A job in the background starts with Ctrl-C ignored, and some tests send it.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    kept = list(items)
    if config.getoption("--gpu-only"):
        kept = list(filter(_uses_a_gpu, kept))
    if device := config.getoption("--device"):
        kept = [item for item in kept if _suits(item, device)]
    if most := config.getoption("--cases"):
        tests = defaultdict(list)
        for item in kept:
            tests[item.parent, item.originalname].append(item)
        kept = [x for own in tests.values() for x in own[:: -(-len(own) // most)]]
    config.hook.pytest_deselected(items=list({*items} - {*kept}))
    items[:] = kept


def _suits(item, device):
    given = item.callspec.params if hasattr(item, "callspec") else {}
    return given.get("device", device) == device and _uses_a_gpu(item) == (device == "cuda")


def _uses_a_gpu(item):
    name = item.nodeid.lower().partition("::")[2]
    return "cuda" in name or "gpu" in name or "cuda" in item.fixturenames


@pytest.fixture(autouse=True)
def _same_draws(monkeypatch):
    """A test's unseeded numbers do not depend on the tests before it."""
    monkeypatch.setattr(uniform, "_draws", itertools.count())


@pytest.fixture
def plain_options():
    """For tests that set these options themselves, or look at where kernels ran."""
    tw.configure(streams=1, memory="device", execution_space=None)
    yield
    tw.configure(**MODES[MODE])


@pytest.fixture(params=["lazy", "cuda"])
def queued_device(request, plain_options):
    """A device with streams: a hostile one on the host, and the card."""
    return lazy_device().device if request.param == "lazy" else usable("cuda")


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
