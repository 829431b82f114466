"""The public interface keeps what the last release had, and its docstrings are complete."""

import re
from pathlib import Path

import numpy as np
import pytest

griffe = pytest.importorskip("griffe")
interface = pytest.importorskip("interface")

# Griffe takes a few seconds to read the source.
pytestmark = pytest.mark.slow

# Changes since the release. CHANGELOG.md lists the seeds and the iterations, and a size of None
# means what one of () did.
MEANT = {
    "tilewise.random: Parameter default was changed: seed",
    "tilewise.random.normal: Parameter default was changed: seed",
    "tilewise.random.normal: Parameter default was changed: size",
    "tilewise.random.uniform: Parameter default was changed: seed",
    "tilewise.random.uniform: Parameter default was changed: size",
    "tilewise.solvers.davidson: Parameter default was changed: max_iterations",
}
# Members that tilewise's own planner and kernels use, and that others may not count on.
INTERNAL = {
    "Contraction": "flops nbytes traffic",
    "GroupedContraction": "depths flops gathered nbytes spans traffic",
    "Map": "elements flops nbytes traffic",
    "Matrices": "elements",
    "Placement": "take",
    "Reduction": "elements flops nbytes traffic",
    "Settings": "kernels",
    "Vector": "part",
}
# What a name in each of these modules or classes mirrors, if that has the name too.
NUMPY = {
    "tilewise": np,
    "tilewise.Array": np.ndarray,
    "tilewise.array_api.fft": np.fft,
    "tilewise.array_api.linalg": np.linalg,
    "tilewise.linalg": np.linalg,
    "tilewise.random": np.random,
}
# The methods of other classes are shown by the example of the class or of what returns it.
WITH_EXAMPLES = {"Array", "Expression", "SparseArray"}


def breaks(old, new):
    """What a program that keeps to the old signatures can no longer do."""
    for name, before in old.items():
        after = new.get(name)
        if after is None:
            yield f"{name} is gone"
        elif before.startswith("(") and after.startswith("("):
            stubs = (griffe.visit("m", Path("m.py"), f"def f{x}: ...") for x in (before, after))
            for found in griffe.find_breaking_changes(*stubs):
                yield f"{name}: {found.kind.value}: {(found.old_value or found.new_value).name}"
        elif before and before != after:
            yield f"{name}{before} is now {name}{after}"


def test_all_that_was_released_still_works():
    lines = Path(__file__).with_name("released.txt").read_text("utf-8").splitlines()
    released = dict(re.fullmatch(r"(.*?)((?:\(| = ).*|)", line).groups() for line in lines)
    assert set(breaks(released, interface.signatures(everything=True))) == MEANT


@pytest.mark.parametrize(
    "after", [None, "(b=1)", "(b, a)", "(a, *, b=1)", "(a, b=2)", "(a, b)", "(a, b=1, *, c)", ""]
)
def test_a_break_is_found(after):
    assert list(breaks({"f": "(a, b=1)"}, {"f": after}))
    assert not list(breaks({"f": "(a, b=1)"}, {"f": "(a=0, b=1, c=2, *, d=3)"}))


def test_the_page_of_numpys_functions_has_no_others():
    others = [name for name in interface.loaded().exports if not hasattr(np, name)]
    assert others == ["sliding_window_view"], "give each of the others an entry in docs/reference/"


def gaps(path, entry, needs_example=True):
    """What the docstring of a public function, class or constant lacks."""
    home, _, name = path.rpartition(".")
    if entry.is_attribute:
        if name not in interface.described(entry.parent, "attributes"):
            yield f"{path} is not among the Attributes of its module"
        return
    if not entry.docstring:
        yield f"{path} has no docstring"
        return
    if re.search(r":(func|meth|class|attr):|\n-----", entry.docstring.value):
        yield f"{path} is not in Markdown and the Google style"
    if hasattr(NUMPY.get(home), name) or name == "sliding_window_view":
        return
    listed = [name.lstrip("*") for name in interface.described(entry, "parameters")]
    parameters = [p.name for p in entry.parameters if p.name not in ("self", "cls")]
    if listed != parameters and path != "tilewise.configure":
        yield f"{path} takes {parameters}, but its Args are {listed}"
    if entry.is_class:
        # Errors and the objects that tilewise makes need no example of their own.
        needs_example = bool(listed)
        for key, member in interface.members(entry).items():
            member = interface.target(member)
            if key in INTERNAL.get(name, "").split() or key == "code":
                continue
            if member.is_function:
                needs = name in WITH_EXAMPLES and len(member.parameters) > 1
                yield from gaps(f"{path}.{key}", member, needs)
            elif not interface.is_documented(entry, key):
                yield f"{path}.{key} is not described"
    if needs_example and ">>>" not in entry.docstring.value.partition("Examples:")[2]:
        yield f"{path} has no Examples"


def test_each_name_that_numpy_lacks_has_its_parameters_and_an_example():
    found = [gap for path, entry in interface.entries().items() for gap in gaps(path, entry)]
    assert not found, "\n".join(found)
