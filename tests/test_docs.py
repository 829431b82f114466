"""The examples in the manual run as they are printed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
LINK = re.compile(r"\[[^][\"]*\]\(([\w./-]*)(?:#([\w-]+))?\)")
PAGES = {
    path.relative_to(ROOT).as_posix(): examples
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (examples := EXAMPLE.findall(path.read_text("utf-8")))
}


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page):
    # A process of its own, since an example may configure tilewise or register a back end.
    paths = [str(ROOT / "src"), os.environ.get("PYTHONPATH", "")]
    done = subprocess.run(
        [sys.executable, "-c", "\n".join(PAGES[page])],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), "MPLBACKEND": "agg"},
        capture_output=True,
        text=True,
    )
    if missing := re.search(
        r"No module named '(cupy|pyscf|torch)'|CUDA is not usable", done.stderr
    ):
        pytest.skip(f"ran as far as it could: {missing[0]}")
    assert done.returncode == 0, done.stderr


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    broken = []
    for pattern in ("*.md", "docs/*.md", "benchmarks/*.md", "examples/*/*.md"):
        for page in ROOT.glob(pattern):
            for file, anchor in LINK.findall(page.read_text("utf-8")):
                target = page.parent / file if file else page
                if not target.exists() or (anchor and anchor not in anchors(target)):
                    broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken
