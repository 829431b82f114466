"""What kernels need to know of the processor."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from tilewise.compute.cpu.native.host import has_feature, host_target, is_arm

LINE = 64  # bytes in a cache line


class Machine(NamedTuple):
    """Any machine's kernels run on any host, since LLVM splits vectors that are too wide."""

    unit: str
    vector_bytes: int
    registers: int
    level2: int = 512 << 10  # bytes of cache that a core has to itself
    level3: int = 32 << 20  # more than this is shared with too many others to count on
    lines_in_set: int = 16  # prefetched lines that can compete for one set and still be found
    held_share: float = 3 / 8  # of the second cache, for the block that a product keeps there

    @property
    def small_bytes(self) -> int:
        """The most that a map or a reduction moves without caring about caches or threads."""
        return min(self.level2, 640 << 10)

    def bypasses_caches(self, nbytes: int) -> bool:
        """Whether an output is too large to be found in cache by whatever reads it next."""
        return nbytes >= max(self.level3 // 2, 4 * self.level2)


AVX512 = Machine("AVX-512", 64, 32)
AVX2 = Machine("AVX2", 32, 16)
NEON = Machine("NEON", 16, 32)
BASELINE = Machine("128-bit", 16, 16)


@cache
def host_machine() -> Machine:
    if has_feature("avx512vl"):
        machine = AVX512._replace(level2=1 << 20)
    else:
        machine = AVX2 if has_feature("avx2") else NEON if is_arm() else BASELINE
    if host_target()[1].startswith("znver"):  # what leaves the second cache stays in the third
        machine = machine._replace(lines_in_set=32, held_share=9 / 16)
    sizes = _cache_sizes()
    return machine._replace(
        level2=min(max(sizes.get(2, machine.level2), 256 << 10), 2 << 20),
        level3=min(sizes.get(3, machine.level3), machine.level3),
    )


def _cache_sizes() -> dict[int, int]:
    """Bytes by level, where the system tells."""
    sizes = {}
    for entry in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        try:
            level, size = ((entry / name).read_text().strip() for name in ("level", "size"))
            sizes[int(level)] = int(size.removesuffix("K")) << 10
        except (OSError, ValueError):
            continue
    return sizes
