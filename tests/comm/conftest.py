"""The plans that are checked here are those of the benchmarks."""

import sys

from support.ranks import ROOT

sys.path.append(str(ROOT))
