"""Outside the layers' own files, the finite networks and the PyTorch bridge, no code asks which
class a layer is. It asks for a trait, so that a new layer needs no change elsewhere."""

import ast
import importlib
from pathlib import Path

import pytest

from widelimit.kernels.model.layers import LAYER_TYPES, Layer

ROOT = Path(__file__).parents[1]
SOURCE = ["kernels/**/*.py", "limits/**/*.py", "verify/**/*.py", "src/widelimit/*.py"]
SOURCE += ["src/widelimit/cli/**/*.py"]
MAY_ASK = ("kernels/model/layers/", "limits/networks/", "limits/pytorch/")

# Asking whether something is a `Layer` at all is a check of input, and suits every new layer.
CLASSES = {base for kind in LAYER_TYPES.values() for base in kind.mro() if issubclass(base, Layer)}
CLASSES.remove(Layer)
NAMES = {kind.__name__ for kind in CLASSES}


class Scan:
    """One file, with its names for layer classes: imported ones, and those assigned from them."""

    def __init__(self, source):
        self.nodes = list(ast.walk(ast.parse(source)))
        self.imported = {}
        for node in self.nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    self.imported[alias.asname or alias.name] = prefix + alias.name
        self.assigned = set()
        for node in self.nodes:
            if isinstance(node, ast.Assign | ast.AnnAssign) and self.names_a_class(node.value):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                self.assigned.update(map(ast.unparse, targets))

    def names_a_class(self, node):
        match node:
            case ast.Tuple(elts=parts) | ast.List(elts=parts) | ast.Set(elts=parts):
                return any(map(self.names_a_class, parts))
            case ast.BinOp(left=left, right=right):
                return self.names_a_class(left) or self.names_a_class(right)
            case ast.Starred(value=value):
                return self.names_a_class(value)
            case ast.Name() | ast.Attribute():
                text = ast.unparse(node)
                return text in self.assigned or self.is_imported_class(text)
        return False

    def is_imported_class(self, text):
        first, dot, rest = text.partition(".")
        module, _, name = (self.imported.get(first, "") + dot + rest).rpartition(".")
        if not (module.startswith("widelimit") and name in NAMES):
            return False
        return getattr(importlib.import_module(module), name) in CLASSES

    def asks(self, node):
        match node:
            case ast.Call(func=ast.Name(id="isinstance" | "issubclass"), args=[_, kinds]):
                return self.names_a_class(kinds)
            case ast.MatchClass(cls=kind) | ast.MatchValue(value=kind):
                return self.names_a_class(kind)
            case ast.Match(subject=ast.Attribute(attr="type_name")):
                return True
            case ast.Compare(left=ast.Attribute(attr="type_name"), comparators=[other]):
                return any(isinstance(part, ast.Constant) for part in ast.walk(other))
            case ast.Compare(left=left, comparators=others):
                return any(map(self.names_a_class, [left, *others]))
        return False

    def questions(self):
        return [node.lineno for node in self.nodes if self.asks(node)]


def test_no_other_code_asks_which_class_a_layer_is():
    files = {path.relative_to(ROOT) for pattern in SOURCE for path in ROOT.glob(pattern)}
    assert len(files) > 200
    found = [
        f"{file}:{line}"
        for file in sorted(files)
        if not file.as_posix().startswith(MAY_ASK)
        for line in Scan((ROOT / file).read_text(encoding="utf-8")).questions()
    ]
    assert found == []


IMPORTS = """
import sympy as sp
import widelimit as wl
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.layers import Layer, Pool as Window
"""


@pytest.mark.parametrize(
    ("code", "asks"),
    [
        ("isinstance(a, int | nn.Conv)", True),
        ("issubclass(a, (wl.Dense, str))", True),
        ("KINDS = (Window,)\nisinstance(a, KINDS)", True),
        ("match a:\n  case nn.Dropout(rate=0): pass", True),
        ("type(a) is nn.Sum", True),
        ("a.__class__ in {nn.Local}", True),
        ("a.type_name in ('conv', 'local')", True),
        ("isinstance(a, Layer | sp.Sum)", False),
        ("a = nn.Conv([3])\na == b", False),
    ],
)
def test_the_scan_knows_a_question(code, asks):
    assert bool(Scan(IMPORTS + code).questions()) == asks
