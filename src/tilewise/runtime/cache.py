"""The cache of plans, and of all else that is worked out from layouts alone."""

from tilewise.structure.cache import Cache

plans = Cache(least_bytes=48 << 20, most_bytes=1 << 30, spared=128)
