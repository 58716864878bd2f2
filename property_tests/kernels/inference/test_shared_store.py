"""Stores among other jobs, killed jobs and file systems that can do little."""

import errno
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import widelimit as wl
from widelimit.kernels.inference import drafts, store, tiles
from widelimit.kernels.runtime.exact_covariance import covariance_of

from helpers import assert_close, normal

X = normal(4, 3)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch, tmp_path):
    monkeypatch.setattr(tiles, "LARGEST_TILE", 2)
    monkeypatch.chdir(tmp_path)


def run(weight_var, folder):
    """Whether the job was served. It must get its own kernel, or a refusal that says why."""
    try:
        net = wl.Network(wl.Dense(weight_var=weight_var))
        kernel = wl.nngp(net, X, store=folder, backend="numpy", progress=False)
    except wl.InputError as error:
        if "made for another model" not in str(error):
            raise
        return False
    assert_close(kernel, weight_var * X @ X.T / 3, 1e-14)
    return True


def drafts_in(folder):
    return sorted(Path(folder).rglob("*.partial"))


class Killed(BaseException):
    """Nothing on the way out tidies up after this."""


def before_step(patch, number, action):
    """Call `action` before the job's change to the disk with this number. Returns their names."""
    steps = []

    def counting(real):
        def counted(path, *arguments, **keys):
            if threading.current_thread().name != "zarr_io":  # where Zarr cannot be called again
                steps.append(real.__name__)
                if len(steps) == number + 1:
                    action()
            return real(path, *arguments, **keys)

        return counted

    for name in ("mkdir", "write_bytes", "rename", "replace"):
        patch.setattr(Path, name, counting(getattr(Path, name)))
    return steps


@pytest.fixture
def steps(monkeypatch):
    with monkeypatch.context() as patch:
        names = before_step(patch, -1, None)
        run(1, "undisturbed")
    assert names.count("replace") == 5  # the group, the array and three tiles
    return range(len(names))


@pytest.mark.parametrize("weight_vars", [(1, 2), (1, 1), (1, 2, 1, 2)])
def test_a_race_has_one_winning_model(weight_vars):
    barrier = threading.Barrier(len(weight_vars), timeout=60)

    def released_together(weight_var, folder):
        barrier.wait()
        return run(weight_var, folder)

    with ThreadPoolExecutor(len(weight_vars)) as pool:
        for folder in map(str, range(8)):
            served = list(pool.map(released_together, weight_vars, [folder] * len(weight_vars)))
            (winner,) = {model for model in set(weight_vars) if run(model, folder)}
            assert served == [model == winner for model in weight_vars]
            assert not drafts_in(folder)


@pytest.mark.parametrize("other", [1, 2])
def test_another_job_may_run_between_any_two_steps(steps, other, monkeypatch):
    """Among them: it removes the draft of a tile that this job is about to put in place."""
    for step in steps:
        served, folder = {}, str(step)

        def other_job(served=served, folder=folder):
            served["other"] = run(other, folder)

        with monkeypatch.context() as patch:
            before_step(patch, step, other_job)
            served["first"] = run(1, folder)
        assert served == {"first": run(1, folder), "other": run(other, folder)}
        assert sum(served.values()) == (2 if other == 1 else 1)


def test_the_next_run_removes_what_a_job_killed_at_any_step_left(steps, monkeypatch):
    def kill():
        raise Killed

    left = set()
    for step in steps:
        with monkeypatch.context() as patch:
            before_step(patch, step, kill)
            with pytest.raises(Killed):
                run(1, str(step))
        left |= {draft.parent.name for draft in drafts_in(str(step))} - {str(step)}
        assert run(1, str(step))
        assert not drafts_in(str(step))
    assert left == {"kernel", "0", "1"}


def test_a_tile_whose_draft_was_removed_is_written_again(monkeypatch):
    replace, removed = Path.replace, []

    def after_another_job_starts(draft, path):
        if Path(path).parent.parent.name == "c" and len(removed) < 5:
            removed.append(draft)
            drafts.remove([draft])
        return replace(draft, path)

    monkeypatch.setattr(Path, "replace", after_another_job_starts)
    assert run(1, "s")
    assert len(removed) == 5
    assert len([*Path("s/kernel/c").glob("*/*")]) == 3


def test_only_the_stores_own_drafts_are_removed():
    found = wl.posterior(wl.Network(wl.Dense()), X, X[:, 0], noise_var=1, store="s")
    found.predict(-X)
    (row,) = Path("s").glob("against-*/c/0")
    ours, theirs = row / "0.1f.partial", Path("s/download.partial")
    ours.touch()
    theirs.touch()
    assert not run(2, "s")
    assert ours.exists()  # a store that is refused is unchanged
    assert run(1, "s")
    assert drafts_in("s") == [theirs]


@pytest.mark.parametrize(("remade", "message"), [(True, "another model"), (False, "was deleted")])
def test_a_job_writes_nothing_to_a_store_that_was_replaced_under_it(remade, message):
    first, second = (
        covariance_of(wl.Network(wl.Dense(weight_var=w)), "numpy", "float64") for w in (1, 2)
    )
    started = tiles.Tiles.of(first, X, None, tiles.Resources("s"))
    shutil.rmtree("s")
    if remade:
        tiles.Tiles.of(second, X, None, tiles.Resources("s"))
    with pytest.raises(wl.InputError, match=message):
        started.assemble()
    assert run(2, "s")


def test_no_hard_links_are_needed(monkeypatch):
    def link(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", link)
    assert run(1, "s")
    found = wl.posterior(wl.Network(wl.Dense()), X, X[:, 0], noise_var=1e-6, store="s")
    np.testing.assert_allclose(found.predict(-X).mean, -X[:, 0], atol=1e-4)


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize(
    "url",
    [
        "memory://",
        "memory://tiles",
        "MEMORY://user:secret@tiles",
        " memory://tiles",
        "simplecache::memory://tiles",
        "zip://tiles::memory://tiles.zip",
        "no-such-protocol://tiles",
    ],
)
def test_a_url_is_refused_and_makes_no_folder(url, kind, tmp_path):
    with pytest.raises(wl.InputError, match="is a URL") as refusal:
        run(1, kind(url))
    assert "secret" not in str(refusal.value)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("url", ["s3://bucket/tiles", "gs://bucket", "file://host/tiles"])
def test_a_remote_url_is_no_folder(url):
    with pytest.raises(wl.InputError, match="is a URL"):
        store.local_folder(url)


@pytest.mark.parametrize("kind", [str, Path])
def test_a_file_url_is_its_folder(tmp_path, kind):
    folder = tmp_path / "my tiles #1"
    assert run(1, kind(folder.as_uri()))
    assert [*tmp_path.iterdir()] == [folder]
    assert not run(2, folder)


@pytest.mark.parametrize("name", ["C:/tiles", "run:1/tiles", "12:30", "/data/s3:/tiles", "a::b"])
def test_a_colon_alone_makes_no_url(name):
    assert store.local_folder(name) == Path(name)
