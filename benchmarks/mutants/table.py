"""The results, in Markdown."""

import collections

from .jobs import BITS_ONLY, PASSED, SILENT, UNCHANGED

_NOTICED = ("refuted", "inconclusive", "crashed", "timed out")
_ROWS = {
    **{f"The quick suite: {result}": result for result in _NOTICED},
    "Only the tests": "tests",
    "Nothing": "nothing",
    "Not the quick suite; the tests are not run": "untested",
    "The quick suite is not run": "unjudged",
}
_DISCARDS = {
    "crash": "crashed",
    "warn": "warned",
    "time out": "timed out",
    "change only a draw's bits": BITS_ONLY,
    "change no result": UNCHANGED,
}


def markdown(mutants, log):
    named = [mutant for mutant in mutants if mutant.named]
    random = [mutant for mutant in mutants if not mutant.named]
    silent = [mutant for mutant in random if log.result("battery", mutant) == SILENT]
    classes = collections.Counter(log.result("battery", mutant) for mutant in random)
    discards = ", ".join(f"{classes[result]} {verb}" for verb, result in _DISCARDS.items())
    lines = [
        f"Of {len(random)} random mutants, {len(silent)} silently change a result, {discards}.",
        "",
        "| Caught by | Named bugs | Random, silent |",
        "| --- | --- | --- |",
    ]
    for title, fate in _ROWS.items():
        counts = [sum(_fate(mutant, log) == fate for mutant in some) for some in (named, silent)]
        if any(counts) or fate not in ("untested", "unjudged"):
            lines.append(f"| {title} | {counts[0]} | {counts[1]} |")
    lines.append(f"| All | {len(named)} | {len(silent)} |")

    survivors = [mutant for mutant in silent if log.result("suite", mutant) == PASSED]
    lines += ["", "| Named bug, or survivor | Changes | Caught by |", "| --- | --- | --- |"]
    for mutant in named + survivors:
        bug = mutant.shown if mutant.named else f"{mutant.file}:{mutant.line}: {mutant.shown}"
        changes = log.get("battery", mutant)
        cells = bug, changes.by if changes else "", _catcher(mutant, log)
        lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(lines)


def _fate(mutant, log):
    suite, tests = log.result("suite", mutant), log.result("tests", mutant)
    if suite != PASSED:
        return suite or "unjudged"
    return {None: "untested", PASSED: "nothing"}.get(tests, "tests")


def _catcher(mutant, log):
    fate = _fate(mutant, log)
    if fate in _NOTICED:
        return f"`{log.get('suite', mutant).by}`: {fate}"
    if fate == "tests":
        return f"`{log.get('tests', mutant).by}`"
    return next(title for title, each in _ROWS.items() if each == fate)
