"""`widelimit verify` and `widelimit claims`."""

from pathlib import Path
from typing import Annotated

import typer

from widelimit.cli import files
from widelimit.cli.data.options import DataOptions, with_data_options
from widelimit.cli.options import Backend, Threads
from widelimit.kernels.model.inputs import is_ragged
from widelimit.kernels.model.model_file import load_model
from widelimit.kernels.support.errors import InputError
from widelimit.verify.engine.effort import EFFORTS
from widelimit.verify.engine.examined_networks import IMAGES, MAX_IMAGES
from widelimit.verify.report import html_report, json_report, ledger, terminal
from widelimit.verify.suite.run import run

_WIDTH_OF_A_LOG = 120


@with_data_options
def verify(
    reader: DataOptions,
    claim: Annotated[
        list[str] | None,
        typer.Argument(help="Claims, or .py files of your own; by default all that apply."),
    ] = None,
    model: Annotated[
        Path | None, typer.Option(help="Your model file, in place of the ReLU and erf CNNs.")
    ] = None,
    data: Annotated[
        Path | None, typer.Option(help="Your inputs, in place of Fashion-MNIST.")
    ] = None,
    effort: Annotated[
        str, typer.Option(help=f"How tight the margins are: {', '.join(EFFORTS)}.")
    ] = "standard",
    seed: Annotated[int, typer.Option(help="Picks the images and the networks.")] = 0,
    json: Annotated[Path | None, typer.Option(help="Also write the report to this file.")] = None,
    html: Annotated[
        Path | None, typer.Option(help="Also write the report as one page, with plots.")
    ] = None,
    backend: Backend = "auto",
    threads: Threads = None,
    inputs: Annotated[
        int | None,
        typer.Option(
            help=f"How many inputs the headline claims' finite networks run on: 2 to {MAX_IMAGES}, "
            f"and {IMAGES} by default."
        ),
    ] = None,
    pixels: Annotated[
        int | None,
        typer.Option(
            help="The most pixels that those inputs have along an axis; by default the fewest, "
            "from 4 up, that the model fits."
        ),
    ] = None,
) -> None:
    """Check the papers' claims against finite networks.

    Exit status: 0 every verdict is the expected one; 1 one is not; 2 bad input; 3 none is wrong
    but some are inconclusive.
    """
    claim_files = [Path(name) for name in claim or () if name.lower().endswith(".py")]
    for output in filter(None, (json, html)):
        files.check_writable(output, model, data, *claim_files)
    if json and html and json.resolve() == html.resolve():
        raise InputError(f"--json and --html both name {json}; give each its own file")
    if reader.as_arguments() and not data:
        raise InputError(f"{reader.as_arguments()[0]} acts on your own inputs; give --data")
    network = load_model(model) if model else None
    x = reader.inputs(data, network) if data else None
    if is_ragged(x):
        raise InputError(
            f"the papers' claims are about arrays of one shape, and {data} holds graphs or inputs "
            "that differ in size. Check their kernel with widelimit check, or bring sequences to "
            "one length with --downsample"
        )
    report = run(
        claim or (),
        model=network,
        data=x,
        effort=effort,
        seed=seed,
        backend=backend,
        threads=threads,
        progress=True,
        inputs=inputs,
        pixels=pixels,
    )
    try:  # the files first: a closed pipe ends the program, and a full disk must not hide the table
        if json:
            with files.replacing(json) as file:
                file.write(json_report.to_json(report).encode())
        if html:
            named = {"--model": model, "--data": data, "--inputs": inputs, "--pixels": pixels}
            options = []
            for flag, value in named.items():
                if value:
                    options += [flag, str(value)]
            page = html_report.to_html(report, options + reader.as_arguments(), progress=True)
            with files.replacing(html) as file:
                file.write(page.encode(errors="replace"))
    finally:
        terminal.show(report, terminal.PlainConsole(_WIDTH_OF_A_LOG))
    raise typer.Exit(report.exit_status)


def claims(
    markdown: Annotated[bool, typer.Option("--markdown", help="As the manual's page.")] = False,
) -> None:
    """List the claims."""
    if markdown:
        print(ledger.to_markdown(), end="")
    else:
        ledger.show(terminal.PlainConsole(_WIDTH_OF_A_LOG))
