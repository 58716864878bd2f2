"""Which jobs, of the battery's calls or the suite's claims, a change to a line can reach."""

import ast
import collections

# Numba compiles these, so their lines leave no trace. A job that reads one reaches all of it.
COMPILED = (
    "kernels/backends/numba/lanes.py",
    "kernels/backends/numba/loops.py",
    "limits/networks/box_muller.py",
    "limits/networks/convolution.py",
)
_FUNCTIONS = (ast.FunctionDef, ast.Lambda)


class Reach:
    """`traces` has the lines that each job ran, by file, and `imported` those that import runs.

    Each job was traced in a process of its own, so no line was hidden behind a cache.
    """

    def __init__(self, root, traces, imported):
        self._traces, self._imported = traces, imported
        self._statements = collections.defaultdict(dict)  # by file and line
        self._readers = collections.defaultdict(set)  # the files and lines that have each name
        for folder in ("kernels", "limits", "verify"):
            for path in (root / folder).rglob("*.py"):
                tree = ast.parse(path.read_text())
                self._index(str(path.relative_to(root)), tree, function=None)

    def _index(self, file, parent, function):
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.stmt):
                for line in _own_lines(node):
                    self._statements[file][line] = node, parent, function
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                self._readers[node.id].add((file, node.lineno))
            elif isinstance(node, ast.Attribute):
                self._readers[node.attr].add((file, node.lineno))
            elif isinstance(node, ast.alias) and node.asname:
                self._readers[node.name].add((file, node.lineno))
            self._index(file, node, node if isinstance(node, _FUNCTIONS) else function)

    def jobs(self, file, line, seen=None):
        """Those that run the line's statement, or that read the constant which it defines."""
        seen = set() if seen is None else seen
        if (file, line) in seen or line not in self._statements[file]:
            return set()
        seen.add((file, line))
        if file in COMPILED:
            return {job for job, trace in self._traces.items() if file in trace}

        statement, parent, function = self._statements[file][line]
        if isinstance(statement, ast.FunctionDef):  # a default value matters only in a call
            return self._running(file, range(statement.body[0].lineno, statement.end_lineno + 1))
        if function:
            return self._running(file, _own_lines(statement))
        if isinstance(parent, ast.Module) and isinstance(statement, ast.Assign | ast.AnnAssign):
            places = self._places_that_read(file, statement)
            return set().union(*(self.jobs(*place, seen) for place in places))
        is_loaded = file in self._imported
        return {job for job, trace in self._traces.items() if is_loaded or file in trace}

    def _running(self, file, lines):
        if not self._imported.get(file, set()).isdisjoint(lines):
            return set(self._traces)
        return {job for job, trace in self._traces.items() if trace.get(file, set()) & set(lines)}

    def _places_that_read(self, file, assignment):
        for node in ast.walk(assignment):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                is_private = node.id.startswith("_")
                for place in self._readers[node.id]:
                    if place[0] == file or not is_private:
                        yield place


def _own_lines(statement):
    """Those of a simple statement, or of a compound one's header."""
    body = getattr(statement, "body", None)
    last = body[0].lineno - 1 if body else statement.end_lineno
    return range(statement.lineno, max(last, statement.lineno) + 1)
