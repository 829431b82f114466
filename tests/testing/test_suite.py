"""The suite itself: how it loads, what it selects, and that it catches faulty back ends."""

import itertools
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tilewise as tw
from tilewise.compute import Buffer, Contraction, Kernel, Launch
from tilewise.compute.reference import ReferenceBackend

_numbers = itertools.count()
CONTRACT = ReferenceBackend.kernels[0]


def registered(**overrides):
    """The name of a new kind of device: the reference, with some members replaced."""
    kind = f"suspect{next(_numbers)}"
    backend = type("Suspect", (ReferenceBackend,), {"device": kind, **overrides})
    tw.compute.register(kind, lambda _: backend())
    return kind


def python(*arguments, cwd=None):
    source = {
        "PYTHONPATH": str(Path(tw.__file__).parents[1]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | source)


def test_it_loads_on_demand_and_says_when_pytest_is_missing():
    script = """
import sys, tilewise as tw
assert not {"pytest", "tilewise.testing"} & set(sys.modules) and not hasattr(tw, "tests")
sys.modules["pytest"] = None
tw.testing
"""
    last_line = python("-c", script).stderr.splitlines()[-1]
    assert last_line.startswith("ModuleNotFoundError: tilewise.testing needs pytest")


def test_in_another_project_failures_are_explained_and_an_unusable_device_fails(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nfilterwarnings = error\n")
    (tmp_path / "test_mine.py").write_text("""
import tilewise as tw
from tilewise.compute.reference import ReferenceBackend

class Mine(ReferenceBackend):
    device, capacity = "mine", 12345

tw.compute.register("mine", lambda _: Mine())
tw.compute.register("broken", lambda _: 1 / 0)
mine, broken = (tw.testing.suite(kind, topics=["memory"]) for kind in ("mine", "broken"))
""")
    output = python("-m", "pytest", "-k", "capacity or empty", "--tb=short", cwd=tmp_path).stdout
    assert "assert 16777216 <= 12345" in output
    assert 'device "broken" is not usable' in output
    assert "3 failed, 1 passed" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"topics": ["maps"]}, "unknown topic 'maps'; the topics are memory, map,"),
        ({"topics": "map"}, "topics takes a list"),
        ({"topics": []}, "topics takes a list"),
        ({"dtypes": np.float32}, "dtypes takes a list"),
        ({"dtypes": ["float24"]}, "not an element type"),
    ],
)
def test_bad_choices_are_refused(arguments, message):
    with pytest.raises(tw.InvalidError, match=message):
        tw.testing.suite("cpu", **arguments)


def test_topics_types_and_sizes_are_chosen():
    chosen = tw.testing.suite("cpu", topics=["contract"], dtypes=["int8"], large=False)
    assert not hasattr(chosen, "map")
    assert not hasattr(chosen.contract, "test_large")
    assert not hasattr(chosen.contract, "test_conjugation_and_accumulation")
    assert chosen.contract.test_every_type.pytestmark[0].args == ("dtype", [np.int8])
    # Choosing for one suite takes nothing from the next.
    whole = tw.testing.suite("cpu").contract
    assert hasattr(whole, "test_large")
    assert len(whole.test_every_type.pytestmark[0].args[1]) == 15


def only_float32(kernel):
    def prepare(table, settings):
        types = {step.dtype.name for step in getattr(table, "program", [table])}
        return kernel.prepare(table, settings) if types == {"float32"} else f"it has {types}"

    return replace(kernel, prepare=prepare)


TestNoOtherTypeReachesTheKernels = tw.testing.suite(
    registered(kernels=[*map(only_float32, ReferenceBackend.kernels)]),
    topics=["map", "arithmetic", "reduce", "contract", "grouped"],
    dtypes=["float32"],
    large=False,
)


def after(mischief):
    """A kernel that computes the right answer, and then calls ``mischief(out, a, workspace)``."""

    def prepare(table, settings):
        def run(out, inputs, scalars, workspace):
            CONTRACT.prepare(table, settings).run(out, inputs, scalars, workspace)
            mischief(*(floats(buffer) for buffer in (out, inputs[0], workspace)))

        return Launch(run, workspace=64)

    return prepare


def floats(buffer):
    """A buffer's elements, and the one after them."""
    return np.lib.stride_tricks.as_strided(buffer.memory, (buffer.nbytes + 8,)).view(np.float64)


def nudge(values):
    """Move one value, if it has a fraction, by no more than its rounding."""
    if values[0] % 0.5 and next(_numbers) % 2:
        values[0] = np.nextafter(values[0], 0)


KERNEL_FAULTS = {
    "elements are wrong": after(lambda out, a, workspace: out.put(0, 0.1)),
    "write beyond the output": after(lambda out, a, workspace: out.put(-1, 0)),
    "write beyond the workspace": after(lambda out, a, workspace: workspace.put(-1, 0)),
    "input changed": after(lambda out, a, workspace: a.put(0, 0.1)),
    "a rerun changed the bits": after(lambda out, a, workspace: nudge(out)),
    "declined without a reason": lambda table, settings: "",
}


@pytest.mark.parametrize("message", KERNEL_FAULTS)
def test_a_faulty_kernel_is_caught_even_behind_a_good_one(message):
    faulty = Kernel("faulty", Contraction, KERNEL_FAULTS[message])
    device = registered(kernels=[*ReferenceBackend.kernels, faulty])
    with pytest.raises(AssertionError, match=message):
        tw.testing.suite(device).contract.test_every_type(device, np.dtype("float64"))


@pytest.mark.parametrize(
    "override",
    [
        {"upload": lambda _, data: Buffer(data, data.ctypes.data, data.nbytes)},
        {"download": lambda _, buffer: buffer.memory},
    ],
    ids=["upload", "download"],
)
def test_memory_that_is_shared_instead_of_copied_is_caught(override):
    device = registered(**override)
    with pytest.raises(AssertionError, match="not equal"):
        tw.testing.suite(device).memory.test_upload_and_download_make_copies(device, 64)
