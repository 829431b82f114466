"""Runs the einsum tests that come with NumPy against ``tw.einsum``.

    python tests/numpy_einsum.py [DEVICE] [pytest's options]

It succeeds if the tests that fail are exactly those of the differences listed here, which
docs/numpy.md explains.
"""

import importlib.util
import os
import sys

import numpy as np
import pytest

import tilewise as tw

DIFFERENCES = {
    "objects and long doubles are not element types": [
        *("einsum_object_errors", "einsum_sums_object", "object_loop"),
        *("einsum_sums_longdouble", "einsum_sums_clongdouble"),
        *("different_paths[g]", "different_paths[G]"),
    ],
    "a result is never a view of an operand": ["einsum_views"],
    "out= always follows the casting rule": ["einsum_0d_out"],
    "integer labels have no upper limit": ["subscript_range"],
    "order= has no effect": ["output_order"],
    "a bad path is an InvalidError": ["path_type_input_invalid"],
}


class Refusal(TypeError, ValueError):
    """We raise one error for all misuse, and quote with the other marks. Neither should stop a
    test before its later checks."""


class Substitution:
    def __init__(self, device):
        self.device = device

    def einsum(self, *arguments, out=None, **options):
        """``tw.einsum`` with NumPy's arrays on the outside, wherever it computes."""
        moves = isinstance(out, np.ndarray) and self.device != "cpu"
        try:
            with tw.options(device=self.device):
                target = tw.asarray(out) if moves else out
                result = tw.einsum(*arguments, out=target, **options).to_numpy()
        except tw.InvalidError as error:
            raise Refusal(str(error).replace('"', "'")) from error
        if moves:
            out[...] = result
        return result[()] if out is None else out

    def pytest_collection_modifyitems(self, items):
        np.einsum = self.einsum
        for item in items:
            params = item.callspec.params if hasattr(item, "callspec") else {}
            if "einsum_fn" in params:
                params["einsum_fn"] = self.einsum
            for reason, names in DIFFERENCES.items():
                if item.name.removeprefix("test_") in names:
                    item.add_marker(pytest.mark.xfail(reason=reason, strict=True))


if __name__ == "__main__":
    options = sys.argv[1:]
    device = options.pop(0) if options and not options[0].startswith("-") else "cpu"
    tests = importlib.util.find_spec("numpy._core.tests.test_einsum").origin
    flags = ["-q", "--noconftest", "-p", "no:cacheprovider", "-c", os.devnull]
    flags += ["-k", "not einsum_path and not sorting_behavior"]  # which never call einsum
    sys.exit(pytest.main([tests, *flags, *options], [Substitution(device)]))
