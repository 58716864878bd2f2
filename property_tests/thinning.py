"""Which cases of a costly product of parameters `make test` leaves to `make test-deep`."""

from collections import defaultdict


def left_out(cases):
    """Those of one test that its marker does not name, or else that lie off the diagonal.

    Case n of the diagonal takes value n of each factor, so every value of every factor is run. A
    short factor starts again, and then skips ahead if it would keep step with one of its length.
    """
    if named := cases[0].get_closest_marker("thinned").args:
        return [case for case in cases if case.callspec.id not in named]
    seen = defaultdict(dict)
    places = [
        tuple(seen[names].setdefault(value, len(seen[names])) for names, value in _factors(case))
        for case in cases
    ]
    lengths = [len(values) for values in seen.values()]
    diagonal = {
        tuple((n + n // size * lengths[:k].count(size)) % size for k, size in enumerate(lengths))
        for n in range(max(lengths))
    }
    return [case for case, place in zip(cases, places, strict=True) if place not in diagonal]


def _factors(case):
    """The names of each `parametrize`, and the identities of their values in this case."""
    given = case.callspec.params
    groups = [mark.args[0] for mark in case.iter_markers("parametrize")]
    groups = [(names,) if isinstance(names, str) else tuple(names) for names in groups]
    groups += [(name,) for name in given if not any(name in names for names in groups)]
    return [(names, tuple(id(given[name]) for name in names)) for names in groups]
