"""The files that commands keep beside their tiles."""

import weakref
from pathlib import Path

import numpy as np
import pytest

from widelimit.cli import files
from widelimit.cli.reproduce.steps import Steps


def test_a_mapped_file_is_unmapped_before_it_is_renamed_or_removed(tmp_path, monkeypatch):
    """Windows would refuse."""
    matrices, mapped_at = [], {}

    def watch(name):
        real = getattr(Path, name)

        def watched(*arguments, **keys):
            mapped_at[name] = matrices[-1]() is not None
            return real(*arguments, **keys)

        monkeypatch.setattr(Path, name, watched)

    def fill(matrix):
        matrices.append(weakref.ref(matrix))
        matrix[:] = 3
        if len(matrices) == 2:
            raise KeyboardInterrupt

    watch("replace")
    watch("unlink")
    files.write_mapped(tmp_path / "k.npy", (1, 2), np.dtype(float), fill)
    with pytest.raises(KeyboardInterrupt):
        files.write_mapped(tmp_path / "k.npy", (1, 2), np.dtype(float), fill)
    assert mapped_at == {"replace": False, "unlink": False}
    assert np.load(tmp_path / "k.npy").tolist() == [[3, 3]]


def test_the_next_run_removes_the_draft_of_a_step(tmp_path, monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    steps = Steps(tmp_path, "an experiment")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", killed)
        patch.setattr(Path, "unlink", lambda *_, **__: None)  # a killed job tidies nothing
        with pytest.raises(KeyboardInterrupt):
            steps.remembered("step", lambda: {"a": np.ones(1)})
    assert [*steps.folder.iterdir()]
    steps.remembered("step", lambda: {"a": np.ones(1)})
    assert [path.suffix for path in steps.folder.iterdir()] == [".npz"]
    assert steps.remembered("step", None)["a"] == 1
