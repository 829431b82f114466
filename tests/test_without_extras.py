"""A plain install has none of the extras, although the tests' own environment has most."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROGRAM = """
import importlib, pkgutil, sys

for name in ("cuda", "cupy", "cupyx", "matplotlib", "mpi4py", "pyscf", "pytest", "torch"):
    sys.modules[name] = None  # importing it now fails

import tilewise as tw
import tilewise.cli

for name in dir(tw):
    if name not in ("testing", "torch"):
        getattr(tw, name)
for module in pkgutil.walk_packages(tilewise.cli.__path__, "tilewise.cli."):
    importlib.import_module(module.name)
assert tilewise.cli.main(["info"]) == 0
assert tilewise.cli.main(["ccsd", sys.argv[1]]) == 0
"""


def test_the_public_names_and_the_command_need_no_extra():
    water = ROOT / "examples" / "molecules" / "h2o_sto3g.fcidump.gz"
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, water], cwd=ROOT / "src", capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "-0.04943856" in done.stdout
