"""einops looks for a back end among the subclasses of its own."""

from typing import Any

from einops._backends import NumpyBackend

import tilewise as tw


class TilewiseBackend(NumpyBackend):  # type: ignore[misc]
    """NumPy's functions hand ``tw.Array`` to tilewise's, so its back end serves."""

    framework_name = "tilewise"

    def is_appropriate_type(self, tensor: object) -> bool:
        return isinstance(tensor, tw.Array)

    def from_numpy(self, x: Any) -> Any:
        return tw.asarray(x)

    def to_numpy(self, x: Any) -> Any:
        return x.to_numpy()
