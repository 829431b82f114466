"""What kernels are chosen by: a description of a card, which can be written without having one."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_per_block: int  # bytes, the most that a kernel can ask for
    shared_per_multiprocessor: int
    l2_bytes: int
    float64_slowdown: int = 2  # against float32, both without the tensor cores
    memory_rate: float = 3.35e12  # bytes a second at the peak

    @property
    def architecture(self) -> str:
        """The compiler's target; from Hopper on, ``a`` admits the chip's own instructions."""
        major, minor = self.capability
        return f"sm_{major}{minor}{'a' if major >= 9 else ''}"
