"""A MkDocs hook that lays the site out as the repository is, so that one link works in both.

The README is the home page, the manual stays under docs/, and each other file or folder that they
link to gets a page. MkDocs then checks every link as it is written.
"""

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]

_LINK = re.compile(r"\]\(([\w./-]+)[#)]")
_CODE = re.compile(r"`[^`\n]+`")
_SERVED_AS_THEY_ARE = {".css", ".ipynb", ".md", ".npy", ".png", ".svg"}


class Listing(File):
    """A page that shows a file or a folder, and that links reach by that path."""

    def is_documentation_page(self) -> bool:
        return True


def on_files(files: Files, config: MkDocsConfig) -> Files:
    paths = ["README.md"]
    for file in list(files):
        if file.src_dir == config.docs_dir:
            files.remove(file)
            if file.inclusion.is_included():
                paths.append(f"docs/{file.src_uri}")

    while paths:
        path = paths.pop()
        if files.get_file_from_path(path) is None:
            file = _file(path, config)
            files.append(file)
            paths += _linked_from(file)
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """GitHub needs a bar in a table's `code` to be escaped, and MkDocs would show the escape."""
    if isinstance(page.file, Listing):
        return markdown
    return _CODE.sub(lambda code: code[0].replace(r"\|", "|"), markdown)


def _file(path: str, config: MkDocsConfig) -> File:
    source = ROOT / path
    if source.suffix in _SERVED_AS_THEY_ARE:
        return File(path, str(ROOT), config.site_dir, use_directory_urls=False)

    listing = Listing(path, None, config.site_dir, False, dest_uri=f"{path}.html")
    listing.inclusion = InclusionLevel.NOT_IN_NAV
    if source.is_dir():
        names = sorted(child.name for child in source.glob("[!._]*"))
        body = "\n".join(f"- [`{name}`]({source.name}/{name})" for name in names)
    else:
        text = source.read_text(encoding="utf-8")
        body = f"``````{source.suffix.removeprefix('.')}\n{text}\n``````"
    listing.content_string = f"---\nsearch: {{exclude: true}}\n---\n# `{path}`\n\n{body}\n"
    return listing


def _linked_from(file: File) -> Iterator[str]:
    """The targets that exist in the repository. MkDocs reports the others."""
    if not file.is_documentation_page():
        return
    for link in _LINK.findall(file.content_string):
        path = posixpath.normpath(posixpath.join(posixpath.dirname(file.src_uri), link))
        if not path.startswith(("..", "/")) and (ROOT / path).exists():
            yield path
