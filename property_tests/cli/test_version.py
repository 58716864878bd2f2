import pkgutil
import re
import tomllib
from pathlib import Path

import widelimit as wl
from widelimit.verify.report import json_report

ROOT = Path(__file__).parents[2]


def test_the_versions_agree(widelimit):
    citation = (ROOT / "CITATION.cff").read_text(encoding="utf-8")
    assert re.findall(r"^version: (.+)$", citation, re.MULTILINE) == [wl.__version__]
    assert widelimit("--version") == (0, f"widelimit {wl.__version__}\n", "")
    assert json_report.versions()["widelimit"] == wl.__version__


def test_the_build_reads_the_packages_version():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    assert "version" not in settings["project"]
    assert pkgutil.resolve_name(settings["tool"]["setuptools"]["dynamic"]["version"]["attr"]) == (
        wl.__version__
    )
