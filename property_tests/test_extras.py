"""A missing extra is reported with a command that suits the way widelimit was installed."""

import json
import shlex

import pytest

import widelimit as wl
from widelimit.kernels.support import extras

FROM_GIT = {"url": "file:///code/widelimit", "vcs_info": {"vcs": "git", "commit_id": "9a508aa"}}
FROM_A_WHEEL = {"url": "file:///it's/widelimit-0.1.0-py3-none-any.whl", "archive_info": {}}


@pytest.mark.parametrize(
    ("record", "requirement"),
    [
        (json.dumps(FROM_GIT), "widelimit[scale] @ git+file:///code/widelimit@9a508aa"),
        (json.dumps(FROM_A_WHEEL), f"widelimit[scale] @ {FROM_A_WHEEL['url']}"),
        (json.dumps({"url": "file:///code/widelimit", "dir_info": {"editable": True}}), ".[scale]"),
        (None, ".[scale]"),
        ('{"url": ', ".[scale]"),
        ('{"vcs_info": null}', ".[scale]"),
    ],
    ids=["git", "wheel", "checkout", "no record", "cut short", "malformed"],
)
def test_the_command_names_the_origin(record, requirement, tmp_path, monkeypatch):
    installed = tmp_path / "widelimit-0.1.0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: widelimit\nVersion: 0.1.0\n")
    if record is not None:
        (installed / "direct_url.json").write_text(record)
    monkeypatch.syspath_prepend(tmp_path)

    with pytest.raises(wl.InputError, match="a store needs absent_library") as refusal:
        extras.imported("absent_library", "scale", "a store")
    assert shlex.split(str(refusal.value).partition("pip install")[2]) == [requirement]
