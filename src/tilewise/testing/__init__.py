"""The conformance suite for back ends, which holds memory and every kernel against NumPy.

One line in a pytest file runs all of it::

    TestMine = tw.testing.suite("mine")
"""

import pkgutil as _pkgutil

try:
    import pytest as _pytest
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "tilewise.testing needs pytest; install it with: pip install pytest", name="pytest"
    ) from error

# pytest explains failed assertions only in modules that it is told of before they are imported.
_pytest.register_assert_rewrite(
    *(module.name for module in _pkgutil.iter_modules(__path__, f"{__name__}."))
)

from tilewise.testing._suite import suite  # noqa: E402

__all__ = ["suite"]
