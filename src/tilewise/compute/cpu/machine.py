"""What kernels need to know of the processor."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from tilewise.compute.cpu.native.jit import host_target

LINE = 64  # bytes in a cache line


class Machine(NamedTuple):
    """Any machine's kernels run on any host, since LLVM splits vectors that are too wide."""

    unit: str
    vector_bytes: int
    registers: int
    level2: int = 512 << 10  # bytes of cache that a core has to itself
    level3: int = 32 << 20


AVX512 = Machine("AVX-512", 64, 32)
AVX2 = Machine("AVX2", 32, 16)
NEON = Machine("NEON", 16, 32)
BASELINE = Machine("128-bit", 16, 16)


def has_feature(name: str) -> bool:
    return f"+{name}" in host_target()[2].split(",")


def is_arm() -> bool:
    return host_target()[0].startswith(("aarch64", "arm64"))


@cache
def host_machine() -> Machine:
    if has_feature("avx512vl"):
        machine = AVX512._replace(level2=1 << 20)
    else:
        machine = AVX2 if has_feature("avx2") else NEON if is_arm() else BASELINE
    sizes = _cache_sizes()
    return machine._replace(
        level2=min(max(sizes.get(2, machine.level2), 256 << 10), 2 << 20),
        level3=min(sizes.get(3, machine.level3), 64 << 20),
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
