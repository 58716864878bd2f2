"""The manual's site shows every public name with its docstring as written, and needs no network."""

import functools
import html
import importlib
import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from interface import MODULES

ROOT = Path(__file__).parents[1]

# A layer that no list names, with a docstring that Markdown would spoil.
NEW_LAYER = '''

__all__ += ["Novel"]


class Novel(Layer):
    """K[a, a'] -> x[i][j] v[b](c) on (count, *pixels), (N, *pixels) or <x, y>, if __a__ holds."""
'''
WRONG_ARGUMENT = '''

__all__ += ["misdescribed"]


def misdescribed(width: int) -> None:
    """Nothing.

    Args:
        breadth: It has no such argument.
    """
'''
BROKEN_LINKS = "\n[a](absent.md) [b](models.md#absent) [c](../kernels/absent.py)\n"
FAULTS = ["absent.md", "#absent", "absent.py", "'breadth'", "unlisted"]


def append(path, text):
    path.write_text(path.read_text("utf-8") + text, "utf-8")


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """One strict build serves every test: of a copy with a layer added, and faults planted."""
    copy = tmp_path_factory.mktemp("checkout")
    for source in ROOT.glob("[!.]*"):
        if source.is_file():
            shutil.copy(source, copy)
        elif source.name not in ("site", "build", "dist"):
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(source, copy / source.name, symlinks=True, ignore=ignore)
    append(copy / "kernels/model/layers/normalisation.py", NEW_LAYER + WRONG_ARGUMENT)
    append(copy / "docs/concepts.md", BROKEN_LINKS)
    (copy / "docs/unlisted.md").write_text("# Not in the navigation\n\n| A |\n| - |\n| `a\\|b` |")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict"]
    return copy / "site", subprocess.run(command, cwd=copy, capture_output=True, text=True)


def plain(text):
    return " ".join(text.replace("`", "").split())


@functools.cache
def entries(site):
    """The text under each name in the reference."""
    found = {}
    for page in site.glob("docs/reference/*.html"):
        for name, entry in re.findall(
            r'<h2 id="([\w.]+)"(.*?)(?=<h2|</article>)', page.read_text("utf-8"), re.DOTALL
        ):
            found[name] = plain(html.unescape(re.sub(r"<[^>]*>", "", entry)))
    return found


@pytest.mark.parametrize("module", [f"widelimit{suffix}" for suffix in MODULES])
def test_every_public_name_is_in_the_reference(build, module):
    site, _ = build
    public = importlib.import_module(module)
    for name in public.__all__:
        opening = inspect.getdoc(getattr(public, name)).split("\n\n")[0]
        assert plain(opening) in entries(site)[f"{module}.{name}"]


def test_a_new_layer_appears_with_its_formula_as_text(build):
    site, _ = build
    assert NEW_LAYER.split('"""')[1] in entries(site)["widelimit.Novel"]
    assert "check_fits" not in entries(site)["widelimit.Novel"]  # nor any of the package's methods


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_the_build(build, fault):
    _, process = build
    assert process.returncode != 0
    messages = re.split(r"^(?=[A-Z]+ +- )", process.stderr, flags=re.MULTILINE)
    assert any(fault in message for message in messages if message.startswith("WARNING"))


def test_the_pages_load_and_link_to_files_of_the_site(build):
    site, _ = build
    for page in [site / "index.html", *site.glob("docs/**/*.html")]:
        found = re.findall(r'<(\w+) [^>]*?(?:href|src)="([^"#]+)', page.read_text("utf-8"))
        assert found
        for tag, address in set(found):
            is_outside_link = tag == "a" and address.startswith("https://")
            if not is_outside_link and "absent" not in address:
                assert (page.parent / address).is_file(), (page.name, address)


def test_a_bar_in_a_table_is_shown_without_its_escape(build):
    site, _ = build
    assert "<td><code>a|b</code></td>" in (site / "docs/unlisted.html").read_text("utf-8")
