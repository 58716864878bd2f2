"""The `widelimit` command."""

import sys

import typer

from widelimit.cli.kernel import kernel
from widelimit.cli.verify import claims, verify
from widelimit.kernels.errors import InputError

app = typer.Typer(
    help="Derive and verify the Gaussian-process limits of wide neural networks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (verify, claims, kernel):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="widelimit")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
