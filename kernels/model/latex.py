"""A network as a LaTeX table, for notebooks."""

from collections.abc import Iterator, Sequence

from widelimit.kernels.model.layers.declaration import Layer
from widelimit.kernels.model.layers.latex_settings import words


def table(layers: Sequence[Layer]) -> str:
    return r"$\begin{array}{ll}" + r" \\ ".join(_rows(layers, "")) + r"\end{array}$"


def _rows(layers: Sequence[Layer], indent: str) -> Iterator[str]:
    for layer in layers:
        yield indent + words(layer.type_name) + " & " + r",\ ".join(layer.latex_settings())
        for prefix, branch in layer.inner.items():
            if not prefix:
                yield from _rows(branch, indent + r"\quad")
                continue
            name = prefix.rstrip(".").replace("branch", "branch ")
            yield indent + r"\quad" + words(name) + " & " + ("" if branch else words("identity"))
            yield from _rows(branch, indent + r"\qquad")
