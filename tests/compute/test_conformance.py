"""The conformance suite on every built-in back end."""

import pytest

import tilewise as tw

TestReference = tw.testing.suite("reference", large=False)
TestCpu = tw.testing.suite("cpu")
TestCuda = pytest.mark.usefixtures("cuda")(tw.testing.suite("cuda"))
