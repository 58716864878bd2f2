"""The manual's examples give what their comments say, and its links lead somewhere."""

import ast
import io
import json
import re
import shlex
import shutil
import tokenize
import tomllib
from pathlib import Path

import numpy as np
import pytest
import typer

import widelimit as wl
from widelimit.cli import app

from helpers import z_limit

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
GUIDES = [name for name in PAGES if name != "tutorial.md"]  # which has a test of its own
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


def assert_is_as_stated(value, comment):
    """A comment may state a verdict, `name 1.23`, some `.attributes`, and a shape for all of them.

    Returns whether it stated any.
    """
    verdicts = re.findall(r"^(?:confirmed|refuted|inconclusive)\b", comment)
    numbers = re.findall(r"\b(\w+_\w+) (\d+\.(\d+))", comment)
    attributes = re.findall(r"(?:^| )\.([a-z_]+)", comment)
    shapes = re.findall(r"(?:^|each )(\(\d+(?:, \d+)+\))", comment)
    for verdict in verdicts:
        assert value == verdict
    for name, number, decimals in numbers:
        assert f"{getattr(value, name):.{len(decimals)}f}" == number
    parts = [getattr(value, name) for name in attributes]
    assert all(part is not None for part in parts)
    for shape in map(ast.literal_eval, shapes):
        for part in parts or (value if isinstance(value, tuple) else [value]):
            assert part.shape == shape
            assert np.isfinite(part.tolist()).all()  # a tensor may require a gradient
    return bool(verdicts or numbers or attributes or shapes)


def run_examples(source):
    """The names that `source` defines, and how many of its comments were held against a value."""
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    comments = {t.start[0]: t.string.lstrip("# ") for t in tokens if t.type == tokenize.COMMENT}
    shown, held = [], 0
    names = {"print": lambda value: shown.append((value, str(value)))}
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Expr):
            shown.clear()
            value = eval(ast.unparse(statement), names)
            value = shown[0][0] if shown else value
        else:
            exec(ast.unparse(statement), names)
            is_assignment = isinstance(statement, ast.Assign)
            value = eval(ast.unparse(statement.targets[0]), names) if is_assignment else None
        held += assert_is_as_stated(value, comments.get(statement.end_lineno, ""))
    return names, held


@pytest.mark.parametrize(
    "line",
    [
        "print('confirmed')  # refuted",
        "np.ones((4, 4)), np.ones((4, 2))  # each (4, 4)",
        "layer = wl.Dense(weight_var=1.25)  # weight_var 1.26",
        "wl.Dense()  # .weight_var and .mean",
    ],
)
def test_a_comment_that_is_untrue_is_caught(line):
    with pytest.raises((AssertionError, AttributeError)):
        run_examples(f"import numpy as np, widelimit as wl\n{line}")


def samples_have_the_kernel(names):
    outputs = names["outputs"]
    products = outputs[:, :, None] * outputs[:, None, :]
    stderr = products.std(axis=0) / np.sqrt(len(outputs))
    assert (abs(products.mean(axis=0) - names["kernel"]) < z_limit(3) * stderr).all()


def the_posterior_follows_the_sine(names):
    prediction, inside = names["prediction"], np.sin(2 * names["new"][0, 0])
    assert prediction.mean[0] == pytest.approx(inside, abs=3 * 1e-3**0.5)  # of the noise's sd
    assert prediction.variance[1] > prediction.variance[0]  # the second is beyond the data
    assert names["mean"] == pytest.approx(prediction.mean)
    assert names["sd"] ** 2 == pytest.approx(prediction.variance)


def the_module_has_gradients(names):
    assert all(parameter.grad.isfinite().all() for parameter in names["module"].parameters())
    assert names["result"].near_from is not None


def the_model_files_are_as_described(names):
    (densenet,) = blocks("models.md", "json")
    assert wl.Network.from_dict(json.loads(densenet)) == names["densenet"]
    (unet,) = blocks("models.md", "toml")
    net = wl.Network.from_dict(tomllib.loads(unet))
    assert wl.nngp(net, np.ones((2, 4, 4, 1)), backend="numpy").shape == (32, 32)


# How many of a page's comments state something, at the least, and what it says in words.
STATED = {"README.md": 2, "activations.md": 1, "finite-width.md": 2, "inference.md": 3}
STATED |= {"python.md": 4, "pytorch.md": 1}
IN_WORDS = {
    "concepts.md": samples_have_the_kernel,
    "inference.md": the_posterior_follows_the_sine,
    "models.md": the_model_files_are_as_described,
    "pytorch.md": the_module_has_gradients,
}


@pytest.mark.filterwarnings("error::widelimit.AccuracyWarning")
@pytest.mark.parametrize("name", [name for name in GUIDES if blocks(name, "python")])
def test_the_python_examples(name, checkout):
    names, held = run_examples("\n".join(blocks(name, "python")))
    assert held >= STATED.get(name, 0)
    if name in IN_WORDS:
        IN_WORDS[name](names)
    for test in [each for each in names if each.startswith("test_")]:
        names[test]()


@pytest.mark.parametrize("name", [name for name in GUIDES if commands(name)])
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
            if words[0] == "kernel":
                expected = wl.nngp(wl.load_model(words[1]), np.load(words[2]))
                np.testing.assert_allclose(np.load(words[words.index("-o") + 1]), expected)
            else:
                assert out.strip()


@pytest.mark.filterwarnings("error::widelimit.AccuracyWarning")
def test_the_tutorial_prints_what_it_shows_in_an_empty_folder(widelimit, capsys):
    (model,) = blocks("tutorial.md", "toml")
    Path("cnn.toml").write_text(model, encoding="utf-8")
    names, printed = {}, []
    for source in blocks("tutorial.md", "python"):
        exec(source, names)
        printed.append(capsys.readouterr().out)
    for words in commands("tutorial.md"):
        status, out, err = widelimit(*words)
        assert status == 0, (out, err)
        printed.append(out)

    for shown, out in zip(blocks("tutorial.md", "text"), printed, strict=True):
        for passage in shown.split("...\n"):
            assert " ".join(passage.split()) in " ".join(out.split())
    assert names["result"]
    assert Path("report.html").is_file()


def test_the_readme_links_to_every_page():
    linked = re.findall(r"\]\(docs/([\w-]+\.md)\)", PAGES["README.md"].read_text("utf-8"))
    assert {"README.md", *linked} == set(PAGES)


@pytest.mark.parametrize("name", PAGES)
def test_the_links(name):
    page = PAGES[name]
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
