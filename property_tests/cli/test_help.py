import pytest


@pytest.mark.parametrize("command", [[], ["kernel"], ["reproduce"]], ids=str)
def test_h_is_short_for_help(widelimit, command):
    status, out, _ = widelimit(*command, "-h")
    assert status == 0
    assert out == widelimit(*command, "--help")[1]


@pytest.mark.parametrize("expression", ["-h*x", "-tanh(h*x)"])
def test_an_expression_with_a_minus_and_an_h_asks_for_no_help(widelimit, expression):
    status, out, _ = widelimit("derive", expression, "--parameter", "h")
    assert status == 0
    assert "Usage" not in out
