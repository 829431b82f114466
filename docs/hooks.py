"""MkDocs hooks that add to the site the files of the repository to which the manual links.

The manual links to examples and to CONTRIBUTING.md by their paths in the repository, so that it
can also be read there. MkDocs only knows the files under docs/.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=(?:#[\w-]+)?\))")


def page_of(path):
    """Where a file of the repository lies in the site's sources."""
    if path.is_relative_to(DOCS):
        return path
    return DOCS / "repository" / f"{path.relative_to(ROOT)}{'' if path.suffix == '.md' else '.md'}"


def relinked(text, path):
    """The Markdown of the file `path`, with its links leading to pages of the site."""

    def link(match):
        target = (path.parent / match[0]).resolve()
        return Path(os.path.relpath(page_of(target), page_of(path).parent)).as_posix()

    return LINK.sub(link, text)


def markdown_of(path):
    title = f"# {path.relative_to(ROOT)}\n\n"
    if path.is_dir():
        names = sorted(child.name for child in path.iterdir() if child.suffix == ".py")
        return title + "".join(f"- [`{name}`]({path.name}/{name})\n" for name in names)
    text = path.read_text("utf-8")
    if path.suffix == ".md":
        return text
    return f"---\nsearch:\n  exclude: true\n---\n\n{title}````{path.suffix[1:]}\n{text}````\n"


def on_files(files, config):
    pending = [
        (Path(page.abs_src_path), page.content_string) for page in files.documentation_pages()
    ]
    added = set()
    while pending:
        source, text = pending.pop()
        for link in LINK.findall(text):
            path = (source.parent / link).resolve()
            # A link that leads nowhere is left for MkDocs to report.
            if path.is_relative_to(DOCS) or path in added or not path.exists():
                continue
            added.add(path)
            content = markdown_of(path)
            pending.append((path, content))
            name = page_of(path).relative_to(DOCS).as_posix()
            inclusion = InclusionLevel.NOT_IN_NAV
            content = relinked(content, path)
            files.append(File.generated(config, name, content=content, inclusion=inclusion))
    return files


def on_page_markdown(markdown, page, config, files):
    if page.file.generated_by:
        return markdown
    return relinked(markdown, Path(page.file.abs_src_path))
