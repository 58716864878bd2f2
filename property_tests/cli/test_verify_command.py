import json
from pathlib import Path

IDS = ["convergence-in-distribution", "mc-variance-rate", "cnn-equals-lcn", "pooling-invariance"]


def test_the_suite_confirms_the_headline_claims(widelimit):
    status, out, _ = widelimit("verify", "--effort", "quick", "--json", "report.json")
    report = json.loads(Path("report.json").read_text())
    assert (status, report["format"], report["seed"]) == (0, 1, 0)
    assert [claim["id"] for claim in report["claims"]] == IDS
    for claim in report["claims"]:
        assert f"{claim['id']}: confirmed" in out
        assert claim["verdict"] == claim["expected"] == "confirmed"
        assert {check["network"] for check in claim["evidence"]} == {"relu", "erf"}
        assert {control["caught"] for control in claim["controls"]} == {True}


def test_claims_are_listed(widelimit):
    status, out, _ = widelimit("claims")
    assert status == 0
    assert set(IDS) <= set(out.splitlines())


def test_a_bad_request_writes_no_report(widelimit):
    status, _, err = widelimit("verify", "--effort", "quik", "--json", "report.json")
    assert status == 2
    assert "Did you mean 'quick'" in err
    assert not list(Path().iterdir())
