"""A MkDocs hook that makes the API reference from what the public modules export."""

from collections.abc import Iterator
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

INDEX = "docs/reference.md"
SUBMODULES = ("torch", "estimators", "strategies", "testing")

# A name of `widelimit` goes on the page of the innermost package here that holds its definition.
TOPICS = {
    "widelimit.kernels.model": "Networks and layers",
    "widelimit.kernels": "Kernels and formulas",
    "widelimit.kernels.inference": "Inference",
    "widelimit.kernels.training": "Training",
    "widelimit.limits.posterior": "Inference",
    "widelimit.limits": "Finite networks",
    "widelimit.verify": "Checks and data",
    "widelimit.kernels.support": "Errors and warnings",
}

_LAYER = "widelimit.kernels.model.layers.declaration.Layer"
_COVARIANCE = "widelimit.kernels.runtime.covariance.Covariance"

# Python-Markdown's names for the markup within a line, but for `code`.
_MARKUP = (
    *("escape", "not_strong", "em_strong", "em_strong2", "html", "entity", "autolink", "automail"),
    *("link", "reference", "short_reference", "mkdocs-autorefs"),
    *("image_link", "image_reference", "short_image_ref"),
)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    _keep_formulas_as_text(_handler(config))
    section = next(item["API reference"] for item in config.nav if "API reference" in item)
    for title, names in _pages(config).items():
        for name in names:
            _drop_draw(name)
        path = f"docs/reference/{title.lower().replace(' ', '-')}.md"
        content = "\n\n".join([f"# {title}", *map(_entry, names)])
        files.append(File.generated(config, path, content=content))
        section.append({title: path})
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """End the index with a link to every name."""
    if page.file.src_uri != INDEX:
        return markdown
    rows = ["", "| Page | Names |", "| --- | --- |"]
    for title, names in _pages(config).items():
        links = ", ".join(f"[`{name.name}`][{name.path}]" for name in names)
        rows.append(f"| {title} | {links} |")
    return markdown + "\n".join(rows)


def _handler(config: MkDocsConfig) -> Any:
    return config.plugins["mkdocstrings"].get_handler("python")


def _keep_formulas_as_text(handler: Any) -> None:
    """A docstring is plain text with `code` in it: x[i][j] is no link, nor *pixels emphasis."""
    convert = handler.env.filters["convert_markdown"]

    def convert_plainly(*arguments: Any, **options: Any) -> Any:
        for name in _MARKUP:
            handler.md.inlinePatterns.deregister(name, strict=False)
        return convert(*arguments, **options)

    handler.env.filters["convert_markdown"] = convert_plainly


def _pages(config: MkDocsConfig) -> dict[str, list[griffe.Alias]]:
    """The public names, under the title of their page."""
    handler = _handler(config)
    package = handler.collect("widelimit", handler.get_options({}))
    pages: dict[str, list[griffe.Alias]] = {title: [] for title in TOPICS.values()}
    for name in sorted(_imported(package), key=_place):
        homes = [home for home in TOPICS if name.canonical_path.startswith(f"{home}.")]
        pages[TOPICS[max(homes, key=len)]].append(name)
    for submodule in SUBMODULES:
        module = package[submodule]
        pages[module.path] = sorted((module[name] for name in module.exports), key=_place)
    return pages


def _imported(package: griffe.Module) -> Iterator[griffe.Alias]:
    """The names that its `__all__` has at run time, which cannot be read from the source."""
    for name, member in package["_public"].members.items():
        is_ours = member.is_alias and member.target_path.startswith("widelimit.")
        if is_ours and not name.startswith("_"):
            package.set_member(name, griffe.Alias(name, member.target_path))
            yield package[name]


def _place(name: griffe.Alias) -> tuple[bool, bool, str]:
    """Functions come first, then classes, and layers last."""
    return _extends(name, _LAYER), name.is_class, name.name


def _extends(name: griffe.Alias, base: str) -> bool:
    return name.is_class and any(ancestor.path == base for ancestor in name.mro())


def _entry(name: griffe.Alias) -> str:
    if _extends(name, _LAYER) or _extends(name, _COVARIANCE):  # its methods serve the package
        return f"::: {name.path}\n    options: {{members: false, inherited_members: false}}"
    if any(parameter.name.startswith("_") for parameter in name.parameters):  # users never make it
        return f"::: {name.path}\n    options: {{merge_init_into_class: false}}"
    return f"::: {name.path}"


def _drop_draw(name: griffe.Alias) -> None:
    """Hypothesis supplies the first argument of a composite strategy, so its callers do not."""
    is_composite = any(each.callable_path.endswith(".composite") for each in name.decorators)
    if is_composite and "draw" in name.parameters:
        del name.parameters["draw"]
