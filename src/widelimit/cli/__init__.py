"""The `widelimit` command. It imports only the subcommand that is run."""

import importlib
import sys
from collections.abc import Container
from typing import Annotated, Any

import typer

from widelimit._version import __version__
from widelimit.cli import streams
from widelimit.kernels.support.errors import InputError

# Each subcommand's module, and its line in --help.
_COMMANDS = {
    "verify": ("verify", "Check the papers' claims against finite networks."),
    "claims": ("verify", "List the claims."),
    "check": ("check", "Check a kernel matrix against finite networks."),
    "width": ("check", "How wide is wide enough, and how many draws?"),
    "kernel": ("kernel", "Compute the Gram matrix of an infinitely wide network."),
    "predict": ("predict", "Predict with the network's Gaussian process, or its training."),
    "source": ("kernel", "Print the code that is generated for a model."),
    "derive": ("derive", "Derive E[phi(u) phi(v)] for an activation."),
    "check-formula": ("derive", "Prove or refute a formula for an activation's map."),
    "phase": ("derive", "Plot the ordered and chaotic phases of a deep network."),
    "reproduce": ("reproduce", "Run one of the papers' experiments."),
}


def _app(imported: Container[str]) -> typer.Typer:
    """The other subcommands are only listed."""
    app = typer.Typer(
        help="Derive and verify the Gaussian-process limits of wide neural networks.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for name, (module, summary) in _COMMANDS.items():
        command: Any = _listed
        if name in imported:
            found = importlib.import_module(f"{__name__}.{module}")
            command = getattr(found, name.replace("-", "_"))
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, short_help=summary)
            continue
        settings: dict[str, Any] = {}
        if module == "derive":  # these take an expression, which may start with a minus, as -h*x
            settings = {"ignore_unknown_options": True, "help_option_names": ["--help"]}
        app.command(name, short_help=summary, context_settings=settings)(command)
    return app


def _listed() -> None:
    """Stands for a subcommand that no argument names."""


def _print_version(asked: bool) -> None:
    if asked:
        print(f"widelimit {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, help="Print the version and exit."),
    ] = False,
) -> None:
    """Declares the options that come before a command."""


def __getattr__(name: str) -> typer.Typer:
    """`app` has every subcommand."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _app(_COMMANDS)


def main() -> None:
    """Run the command. Bad input ends it with a message and the exit status 2."""
    app = _app(sys.argv[1:])
    with streams.guarded():
        try:
            app(prog_name="widelimit")
        except InputError as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(2)
