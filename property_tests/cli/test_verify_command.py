import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest

from widelimit.verify.suite.catalog import catalog

ROOT = Path(__file__).parents[2]
IDS = ["convergence-in-distribution", "mc-variance-rate", "cnn-equals-lcn", "pooling-invariance"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += text


@pytest.mark.deep  # .ci/run gives it the report of the wheel's run
def test_the_suite_gives_every_claim_its_expected_verdict(widelimit, pytestconfig):
    if folder := pytestconfig.getoption("--suite-report"):
        status, out = 0, (folder / "out.txt").read_text(encoding="utf-8")
    else:
        folder = Path()
        status, out, _ = widelimit(
            "verify", "--effort", "quick", "--json", "r.json", "--html", "r.html"
        )
    report, page = json.loads((folder / "r.json").read_text()), Page(folder / "r.html")
    claims = report["claims"]
    assert [claim["id"] for claim in claims if claim["verdict"] != claim["expected"]] == []
    assert (status, report["format"], report["seed"]) == (0, 1, 0)
    assert [claim["id"] for claim in claims[:4]] == IDS
    assert page.tags.count("section") == len(claims) >= 40
    assert all(re.match("#|data:image/", link) for link in page.links)
    assert f"Claims with the expected verdict: {len(claims)} of {len(claims)}." in out
    assert sum(count["as_expected"] for count in report["counts"].values()) == len(claims)
    for claim in claims[:4]:
        assert {check["network"] for check in claim["evidence"]} == {"relu", "erf"}
    for claim, following in zip(claims, [*claims[1:], None], strict=True):
        assert f"{claim['id']}: {claim['expected']}" in out
        assert f"widelimit verify {claim['id']} --seed 0 --effort quick" in page.text
        assert {check["method"] for check in claim["evidence"]} == set(claim["methods"])
        if claim["expected"] == "confirmed":
            assert {control["caught"] for control in claim["controls"]} == {True}
        else:
            assert claim["erratum"]["kind"] in ("misprint", "substantive")
            assert following["id"] == claim["id"].replace("as-printed", "corrected")


def test_the_manuals_page_is_the_catalogue(widelimit):
    assert widelimit("claims", "--markdown")[1] == (ROOT / "docs/claims.md").read_text()


def test_a_users_claim_runs_and_its_text_stays_text(widelimit):
    text, name = "<script>alert(1)</script> [red]$^$ {{ 7 * 7 }}", "it's <b>.py"
    source = (ROOT / "examples/own_claim.py").read_text()
    Path(name).write_text(source.replace("cosine-kernel", text).replace("One cosine", text))
    status, out, _ = widelimit("verify", name, "--html", "r.html")
    page = Page("r.html")
    assert status == 0
    assert f"{text}: confirmed" in out
    assert f"{text}: confirmed" in " ".join(page.text.split())
    assert not {"script", "b"} & set(page.tags)
    assert """widelimit verify 'it'"'"'s <b>.py' --seed 0""" in page.text


def test_a_claim_that_crashes_is_reported_and_the_others_run(widelimit):
    shutil.copy(ROOT / "examples/own_claim.py", "good.py")
    Path("bad.py").write_text(
        "from widelimit.testing import claim\nbad = claim('bad', 'It fails.')(lambda seed: 1 / 0)"
    )
    status, out, _ = widelimit("verify", "bad.py", "good.py", "moment-bound", "--json", "r.json")
    found = {claim["id"]: claim for claim in json.loads(Path("r.json").read_text())["claims"]}
    assert status == 3
    assert "bad crashed: ZeroDivisionError: division by zero (bad.py, line 2)" in out
    assert "ZeroDivisionError" in found["bad"]["crash"]
    assert found["cosine-kernel"]["verdict"] == found["moment-bound"]["verdict"] == "confirmed"


@pytest.mark.parametrize(
    ("source", "message"), [("", "has no claims"), ("def", "SyntaxError"), (None, "No such file")]
)
def test_a_bad_file_of_claims(widelimit, source, message):
    if source is not None:
        Path("mine.py").write_text(source)
    status, _, err = widelimit("verify", "mine.py")
    assert status == 2
    assert message in err


def test_claims_are_listed(widelimit):
    status, out, _ = widelimit("claims")
    assert status == 0
    assert set(catalog()) <= set(out.splitlines())
    for claim in catalog().values():
        entry = " ".join(out.partition(f"\n{claim.id}\n")[2].partition("\n\n")[0].split())
        assert ("Evidence: identity" in entry) == claim.is_identity
        assert (f"Calls: {', '.join(claim.calls)}." in entry) == bool(claim.calls)


def test_a_bad_request_writes_no_report(widelimit):
    status, _, err = widelimit("verify", "--effort", "quik", "--json", "report.json")
    assert status == 2
    assert "Did you mean 'quick'" in err
    assert not list(Path().iterdir())
