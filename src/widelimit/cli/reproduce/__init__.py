"""`widelimit reproduce`."""

import typer

from widelimit.cli.reproduce import experiments
from widelimit.cli.reproduce.cntk import cntk
from widelimit.cli.reproduce.graph_ntk import graph_ntk
from widelimit.cli.reproduce.lee_2018 import lee_2018
from widelimit.cli.reproduce.table_1 import table_one
from widelimit.verify.reproductions import (
    figure_1,
    figure_4,
    figure_5,
    figure_6,
    figure_7,
    figure_11,
)

_ON_IMAGES = {1: figure_1, 4: figure_4, 5: figure_5, 6: figure_6, 7: figure_7, 11: figure_11}
_TRAINED = 1, 6, 7
_DRAWN_WITH = {8: 6, 9: 6, 10: 5}

reproduce = typer.Typer(
    help="Run one of the papers' experiments.", no_args_is_help=True, rich_markup_mode=None
)
reproduce.command("table-1")(table_one)
for asked in sorted(_ON_IMAGES | _DRAWN_WITH):
    number = _DRAWN_WITH.get(asked, asked)
    text = _ON_IMAGES[number].__doc__ if asked == number else f"The same as figure-{number}."
    make = experiments.with_trained_networks if number in _TRAINED else experiments.on_images
    command = make(f"figure-{number}", _ON_IMAGES[number])
    reproduce.command(f"figure-{asked}", help=text, short_help=text)(command)
reproduce.command()(experiments.mmd)
reproduce.command()(experiments.posteriors)
reproduce.command()(experiments.training)
reproduce.command("lee-2018")(lee_2018)
reproduce.command()(cntk)
reproduce.command("graph-ntk")(graph_ntk)
