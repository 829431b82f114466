"""The whole conformance suite on this back end, which has to be installed first."""

import tilewise as tw

TestTorch = tw.testing.suite("torch")
