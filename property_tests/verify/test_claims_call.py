"""A claim calls the public functions that it names, and an identity calls none."""

import contextlib
import dataclasses
import inspect
import pkgutil
import sys
import threading

import pytest

import widelimit as wl
from widelimit.verify.engine.claim import Findings
from widelimit.verify.suite.catalog import catalog, sections
from widelimit.verify.suite.run import run

# Those that only read data or a file compute nothing that a claim could judge.
COMPUTING = {name for name in wl.__all__ if inspect.isfunction(getattr(wl, name))} - {
    "fashion_mnist",
    "load_model",
    "read_graphs",
}
CALLING = [claim.id for claim in catalog().values() if claim.calls]
IDENTITIES = [claim.id for claim in catalog().values() if claim.is_identity]


class EnoughEntered(BaseException):
    """Not an Exception, which a run would report as a crash."""


def code_of(name):
    found = pkgutil.resolve_name(f"widelimit.{name}")
    return inspect.unwrap(found.__init__ if inspect.isclass(found) else found).__code__


def entered(claim_id, names, *, enough):
    """Which of `names` the claim calls, however it imported them. It is stopped at `enough`."""
    watched, found = {code_of(name): name for name in names}, set()

    def on_call(frame, *_):
        if frame.f_code in watched:
            found.add(watched[frame.f_code])
            if len(found) == enough:
                raise EnoughEntered

    before = sys.gettrace(), threading.gettrace()
    threading.settrace(on_call)
    sys.settrace(on_call)
    try:
        with contextlib.suppress(EnoughEntered):
            (outcome,) = run([claim_id], effort="quick").outcomes
            assert outcome.crash is None
    finally:
        sys.settrace(before[0])
        threading.settrace(before[1])
    return found


@pytest.mark.parametrize("claim_id", CALLING)
def test_a_claim_calls_the_public_functions_that_it_names(claim_id):
    names = set(catalog()[claim_id].calls)
    assert {name.partition(".")[0] for name in names} <= set(wl.__all__)
    assert entered(claim_id, names, enough=len(names)) == names


@pytest.mark.parametrize("claim_id", IDENTITIES)
def test_an_identity_calls_no_public_function(claim_id):
    assert entered(claim_id, COMPUTING, enough=1) == set()


def test_a_function_that_is_named_and_not_called_is_noticed(monkeypatch):
    def examine(examiner):
        examiner.kernel(wl.Network(wl.Dense()), [[1.0]])
        return Findings()

    claim = dataclasses.replace(catalog()["gp-posterior"], examine=examine)
    monkeypatch.setitem(catalog(), claim.id, claim)
    assert entered(claim.id, ["nngp", "posterior"], enough=2) == {"nngp"}


@pytest.mark.parametrize("title", sections())
def test_a_sections_claims_are_listed_together(title):
    headings = [claim.section for claim in sections()[title] if not claim.is_headline]
    assert all(headings)
    assert headings == sorted(headings, key=headings.index)
