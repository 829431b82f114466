"""The hardest topics of the conformance suite on the streaming back end, with too little room."""

import tilewise as tw
from support.lazy_device import lazy_device
from tilewise.compute.streaming.backend import StreamingBackend


class Cramped(StreamingBackend):
    def __init__(self, _):
        super().__init__(lazy_device(), 1)
        self.device = "cramped"

    def _prepare(self, table, settings):
        self._limit = max(table.traffic // 2, 6000)
        return super()._prepare(table, settings)


tw.compute.register("cramped", Cramped)
TestStreaming = tw.testing.suite(
    "cramped", topics=["reduce", "grouped"], dtypes=["float64"], large=False
)
