"""`make mutants`: its named bugs still apply, and its shortcuts hide nothing."""

import importlib
import textwrap
import tomllib
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
NAMED = tomllib.loads((ROOT / "benchmarks/mutants/named.toml").read_text())


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return lambda name: importlib.import_module(f"mutants.{name}")


@pytest.mark.quick
@pytest.mark.parametrize("name", NAMED)
def test_a_named_bug_applies(name):
    bug = NAMED[name]
    source = (ROOT / bug["file"]).read_text()
    assert source.count(bug["old"]) == 1
    compile(source.replace(bug["old"], bug["new"]), bug["file"], "exec")


def test_a_line_reaches_the_jobs_that_depend_on_it(tool, tmp_path):
    source = """\
        _BASE = 2
        SIZE = _BASE + 1
        UNUSED = 4
        def scaled(x, by=5):
            return (
                x * by * SIZE
            )
        def at_import():
            return 6
        at_import()
        """
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/a.py").write_text(textwrap.dedent(source))
    traces = {"scales": {"kernels/a.py": {5}}, "idle": {}}
    reach = tool("reach").Reach(tmp_path, traces, {"kernels/a.py": {1, 2, 3, 4, 8, 9, 10}})
    for line in (1, 2, 4, 6):
        assert reach.jobs("kernels/a.py", line) == {"scales"}
    assert reach.jobs("kernels/a.py", 3) == set()
    assert reach.jobs("kernels/a.py", 9) == {"scales", "idle"}


@pytest.mark.parametrize(
    ("stream", "scale", "shift", "changes"),
    [(1, 1, 0, False), (0, 1.02, 0, True), (0, 1, 0.02, True), (1, 10, 0, True), (1, 1, 3, True)],
)
def test_another_stream_is_no_change_of_law(tool, stream, scale, shift, changes):
    module = tool("changes")

    def call(stream, scale, shift):
        def run(seed):
            normals = np.random.default_rng([seed, stream]).standard_normal(5)
            return [module.numbers(scale * normals + shift)]

        return module.Call(run, seeds=64)

    clean, mutated = call(0, 1, 0), call(stream, scale, shift)
    assert mutated.differs(clean.observe())
    assert mutated.differs_in_law(clean.replicate()) == changes


def test_a_random_mutant_changes_one_line_and_outlasts_other_edits(tool, tmp_path):
    pytest.importorskip("cosmic_ray")
    bugs = tool("bugs")

    def mutants(source):
        (tmp_path / "a.py").write_text(source)
        return list(bugs.drawn(tmp_path, bugs.sites(tmp_path, "a.py"), seed=0))

    source = (ROOT / "limits/statistics/mmd.py").read_text()
    found = mutants(source)
    assert len(found) > 15
    for mutant in found:
        compile(mutant.source, "a.py", "exec")
        pairs = zip(source.splitlines(), mutant.source.splitlines(), strict=True)
        assert [n for n, (old, new) in enumerate(pairs, 1) if old != new] == [mutant.line]
    assert [mutant.key for mutant in mutants("\n" + source)] == [mutant.key for mutant in found]
