"""The bugs: those of named.toml, and cosmic-ray's mutations in an order that a seed gives."""

import collections
import hashlib
import tomllib
from pathlib import Path
from typing import NamedTuple

import parso
from cosmic_ray.ast import ast_nodes
from cosmic_ray.operators.provider import OperatorProvider

TARGETS = (
    *("kernels/**/*.py", "limits/**/*.py"),
    *(f"verify/engine/{name}.py" for name in ("decide", "statistical_tests", "sequential")),
    *(f"verify/engine/{name}.py" for name in ("network_draws", "ladders", "rungs")),
)

# Slips that a person could make. cosmic-ray would also turn + into <<, and == into `is`.
_ARITHMETIC = "Add_Sub Sub_Add Mul_Div Mul_Add Div_Mul FloorDiv_Mul Mod_FloorDiv Pow_Mul"
_COMPARISONS = "Eq_NotEq NotEq_Eq Lt_LtE Lt_Gt LtE_Lt LtE_GtE Gt_GtE Gt_Lt GtE_Gt GtE_LtE"
_NAMES = (
    *(f"ReplaceBinaryOperator_{swap}" for swap in _ARITHMETIC.split()),
    *(f"ReplaceComparisonOperator_{swap}" for swap in _COMPARISONS.split()),
    *("ReplaceUnaryOperator_Delete_USub", "ReplaceUnaryOperator_Delete_Not", "AddNot"),
    *("ReplaceAndWithOr", "ReplaceOrWithAnd", "ReplaceTrueWithFalse", "ReplaceFalseWithTrue"),
    "NumberReplacer",  # adds or subtracts 1
)
_OPERATORS = {name: OperatorProvider()[name]() for name in _NAMES}
_COMPUTE_NOTHING = ("decorator", "assert_stmt", "raise_stmt")


class Mutant(NamedTuple):
    key: str  # it outlasts edits elsewhere in the file
    file: str
    line: int
    source: str  # of the whole file, with the bug
    shown: str
    named: bool = False


class Site(NamedTuple):
    """One operator, number or condition, and the ways to change it."""

    key: str
    file: str
    line: int
    edits: list[tuple[str, int, int]]  # an operator's name, a node's number, a mutation's index


def named(root):
    entries = tomllib.loads(Path(__file__).with_name("named.toml").read_text())
    for name, entry in entries.items():
        before, found, after = (root / entry["file"]).read_text().partition(entry["old"])
        if not found:
            raise SystemExit(f"'{name}' does not apply to {entry['file']}: mend it in named.toml")
        line = before.count("\n") + 1
        yield Mutant(name, entry["file"], line, before + entry["new"] + after, name, named=True)


def targets(root):
    return sorted(str(path.relative_to(root)) for each in TARGETS for path in root.glob(each))


def sites(root, file):
    source = (root / file).read_text()
    edits = collections.defaultdict(list)
    for number, node in enumerate(ast_nodes(parso.parse(source))):
        for name, operator in _OPERATORS.items():
            for index, (start, _) in enumerate(operator.mutation_positions(node)):
                if _computes(node):
                    edits[start].append((name, number, index))

    lines = source.splitlines()
    texts = [line.strip() for line in lines]
    for (line, column), choices in edits.items():
        text = texts[line - 1]
        repeat = texts[: line - 1].count(text)
        place = column - lines[line - 1].index(text)
        yield Site(f"{file}|{text}|{repeat}|{place}", file, line, choices)


def _computes(node):
    is_bare_star = node.parent is not None and node.parent.type in ("parameters", "dictorsetmaker")
    return not is_bare_star and not node.search_ancestor(*_COMPUTE_NOTHING)


def drawn(root, candidates, seed):
    """A mutant of each site, in random order. A site keeps its rank when others come or go."""
    for site in sorted(candidates, key=lambda site: _rank(seed, site.key)):
        name, number, index = site.edits[_rank(seed, site.key, "edit") % len(site.edits)]
        original = (root / site.file).read_text()
        tree = parso.parse(original)
        node = list(ast_nodes(tree))[number]
        siblings = node.parent.children
        at = next(at for at, sibling in enumerate(siblings) if sibling is node)
        changed = _OPERATORS[name].mutate(node, index)
        if changed is not node:
            changed.prefix = node.prefix  # a new number would lose the indentation
            changed.value = changed.value.strip()
        siblings[at] = changed
        source = tree.get_code()

        old, new = (text.splitlines()[site.line - 1].strip() for text in (original, source))
        key = f"{site.key}|{name}|{index}"
        yield Mutant(key, site.file, site.line, source, f"`{old}` became `{new}`")


def _rank(*parts):
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest())
