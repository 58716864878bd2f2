"""`widelimit derive` and `widelimit phase`."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from widelimit.cli import files
from widelimit.kernels.analysis import derive as derivations
from widelimit.kernels.analysis.phase import phase_diagram
from widelimit.kernels.analysis.propagation import critical_point
from widelimit.kernels.support.errors import InputError, one_of
from widelimit.verify.report.terminal import PlainConsole, table

_Expression = Annotated[
    str, typer.Argument(help="An activation: a name such as gelu, or a formula in x.")
]
_TABULATED = (0.01, 0.1, 0.5, 1, 2, 4, 8, 32)


def derive(
    expr: _Expression,
    format: Annotated[str, typer.Option(help="text, latex, or code for NumPy.")] = "text",
) -> None:
    """Derive E[phi(u) phi(v)] for an activation, and show the steps."""
    language = one_of("format", format, ("text", "latex", "code"))
    result = derivations.derive(expr)
    writers = {"text": result.__repr__, "latex": result.latex, "code": result.code}
    print(writers[language]().rstrip())


def phase(
    expr: _Expression,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The plot: .png, .svg or .pdf.")
    ] = Path("phase.png"),
    max_weight_var: Annotated[float | None, typer.Option(help="The plot's right edge.")] = None,
    max_bias_var: Annotated[float, typer.Option(help="The plot's top edge.")] = 1.0,
) -> None:
    """Plot the ordered and chaotic phases of a deep network, and list critical points."""
    kind = one_of("plot format", output.suffix[1:], ("png", "svg", "pdf"))
    files.check_writable(output)
    figure = phase_diagram(expr, max_weight_var=max_weight_var, max_bias_var=max_bias_var)
    with files.replacing(output) as file:
        figure.savefig(file, format=kind, dpi=150)
    rows = table("q*", "critical weight_var", "critical bias_var", "stable")
    for fixed_variance in _TABULATED:
        cells = ["none"]
        with contextlib.suppress(InputError):
            point = critical_point(expr, fixed_variance)
            cells = [
                f"{point.weight_var:.7f}",
                f"{point.bias_var:.7f}",
                "yes" if point.stable else "no",
            ]
        rows.add_row(f"{fixed_variance:g}", *cells)
    PlainConsole().print(rows)
    print(f"Wrote the phase diagram to {output}", file=sys.stderr)
