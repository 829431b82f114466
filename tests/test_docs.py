"""The examples in the manual run as they are printed, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import tilewise as tw

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
LINK = re.compile(r"\[[^][\"]*\]\(([\w./-]*)(?:#([\w-]+))?\)")
PAGES = {
    path.relative_to(ROOT).as_posix(): text
    for pattern in ("*.md", "docs/**/*.md", "benchmarks/*.md", "examples/*/*.md")
    for path in sorted(ROOT.glob(pattern))
    if (text := path.read_text("utf-8"))
}


@pytest.fixture
def restored_options():
    before = tw.get_options()
    yield
    tw.configure(**{name: old for name, old in before.items() if tw.get_options()[name] != old})


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(PAGES[page])])
def test_examples_run(page, tmp_path, monkeypatch, plain_options, restored_options):
    # An example may write files, which must not land in the checkout.
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for example in EXAMPLE.finditer(PAGES[page]):
        # Blank lines make a traceback point into the page.
        source = "\n" * PAGES[page].count("\n", 0, example.start(1)) + example[1]
        try:
            exec(compile(source, ROOT / page, "exec"), names)
        except tw.BackendUnavailableError as error:
            pytest.skip(f"ran as far as it could: {error}")
        except ModuleNotFoundError as error:
            if error.name not in ("pyscf", "torch"):
                raise
            pytest.skip(f"ran as far as it could: {error}")


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    broken = []
    for page, text in PAGES.items():
        for file, anchor in LINK.findall(text):
            target = (ROOT / page).parent / file if file else ROOT / page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page}: {file}#{anchor}")
    assert not broken
