"""The manual's Python examples run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page", ["README.md", "docs/checking.md", "docs/finite-width.md", "docs/inference.md"]
)
def test_the_examples_of(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    blocks, names = re.findall(r"```python\n(.*?)```", Path(page).read_text(), re.DOTALL), {}
    assert blocks
    exec("\n".join(blocks), names)
    for name in [name for name in names if name.startswith("test_")]:
        names[name]()
