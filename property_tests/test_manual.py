"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import typer

import widelimit as wl
from widelimit.cli import app

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
NEEDS_TIME_OR_DATA = re.compile(r"reproduce|--scheduler|/usr/share/")


def blocks(name, language):
    text = PAGES[name].read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(name):
    lines = "".join(blocks(name, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("widelimit")]


@pytest.fixture
def checkout(widelimit):
    shutil.copytree(ROOT / "examples", "examples")
    np.save("x.npy", wl.fashion_mnist()[:3, 3::7, 3::7] / 255)


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "python")])
def test_the_python_examples(name, checkout):
    names = {}
    exec("\n".join(blocks(name, "python")), names)
    for test in [each for each in names if each.startswith("test_")]:
        names[test]()


@pytest.mark.parametrize("name", [name for name in PAGES if commands(name)])
def test_the_commands(name, widelimit, checkout):
    for words in commands(name):
        if NEEDS_TIME_OR_DATA.search(" ".join(words)):
            command = typer.main.get_command(app)
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            command.make_context(command.name, words)  # raises on a wrong option or value
        else:
            status, out, err = widelimit(*words)
            assert status == 0, (words, out, err)


@pytest.mark.parametrize("name", PAGES)
def test_the_links(name):
    page = PAGES[name]
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
