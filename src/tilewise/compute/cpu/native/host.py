"""The processor that code is compiled for."""

from functools import cache

import llvmlite.binding as llvm


@cache
def host_target() -> tuple[str, str, str]:
    """LLVM's triple, its name for the processor, and the processor's features."""
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # on some systems the name alone implies them
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def has_feature(name: str) -> bool:
    return f"+{name}" in host_target()[2].split(",")


def is_arm() -> bool:
    return host_target()[0].startswith(("aarch64", "arm64"))
