import sys

import pytest

from widelimit.cli import main


@pytest.fixture
def widelimit(capsys, monkeypatch, tmp_path):
    """Runs the command in an empty folder, and returns its exit status and what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["widelimit", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
