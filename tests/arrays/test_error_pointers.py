"""An error shows the statement, with carets under the indices at fault."""

import numpy as np
import pytest

import tilewise as tw

A, B, v = tw.ones((2, 3)), tw.ones((4, 5)), tw.ones(3)


def assign(names, expression, target=None):
    (tw.Array() if target is None else target)[names] = expression


@pytest.mark.parametrize(
    "run, message, statement, carets",
    [
        (
            lambda: assign("i,j", 2 * np.exp(A["i,k"]) * B["k,j"]),
            '"k" has extent 3 in operand 1 .* but 4 in operand 2',
            'result["i,j"] = c * exp(x1["i,k"]) * x2["k,j"]',
            "                              ^          ^",
        ),
        (
            lambda: assign("i", A["i,occ"] / (v["occ"] - v["oc"])),
            '"oc" is neither summed .* operand 3 has it',
            'result["i"] = x1["i,occ"] / (x2["occ"] - x3["oc"])',
            "                                             ^^",
        ),
        (
            lambda: assign("i,j", -(A["i,j"] ** 2), B),
            '"i" has extent 2 in operand 1 .* the target',
            'result["i,j"] = -power(x1["i,j"], 2.0)',
            "        ^                  ^",
        ),
        (
            lambda: (A["i,j"] + v["i,j"]).norm(),
            "operand 2 .* needs 1 index names",
            '(x1["i,j"] + x2["i,j"]).norm()',
            "                 ^ ^",
        ),
        (
            lambda: A["i,j"].dot(A["i,k"].conj()),
            "same free names",
            'x1["i,j"].dot(x2["i,k"].conj())',
            "      ^             ^",
        ),
        (
            lambda: assign("i,k", A["i,j"].sum("j")),
            "left side alone",
            'result["i,k"] = x1["i,j"].sum("j")',
            "          ^",
        ),
        (
            lambda: assign("i", v["i"] * (v["i"] & 1)),
            "bitwise_and is not defined for float64",
            'result["i"] = x1["i"] * bitwise_and(x2["i"], c)',
            "                                        ^",
        ),
        (
            lambda: (v["i"] + tw.Array()["i"]).sum(),
            "operand 2 is empty",
            'x1["i"] + x2["i"]',
            "              ^",
        ),
    ],
)
def test_carets(run, message, statement, carets):
    with pytest.raises(tw.InvalidError, match=message) as caught:
        run()
    assert caught.value.__notes__ == [f"    {statement}\n    {carets}"]


def test_a_long_statement_is_cut_to_the_fault():
    with pytest.raises(tw.InvalidError) as caught:
        assign("i", sum([v["i"]] * 200 + [v["j"]] + [v["i"]] * 200))
    text, carets = caught.value.__notes__[0].splitlines()
    assert len(text) < 110 and text[carets.index("^") - 6 :].startswith('x201["j"]')
