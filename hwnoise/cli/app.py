"""The `hwnoise` command. Its modules import the library only when a command runs, to keep --help fast."""

import atexit
import gc
import logging
import sys

import typer

from hwnoise.cli import (
    bench,
    calibrate,
    cells,
    demo,
    esn,
    recorded_twins,
    recordings,
    reproduce,
    runs,
    weights,
)
from hwnoise.cli.output import print_line
from hwnoise.core.errors import HwnoiseError, InstrumentError

app = typer.Typer(
    help="Measure analog hardware's noise, and run the same experiment on its twin or on the bench.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


for _module in (demo, calibrate, cells, recordings, recorded_twins, weights, runs):
    app.add_typer(_module.commands)
app.add_typer(esn.commands, name="esn", help="Echo state network experiments.", no_args_is_help=True)
app.add_typer(
    reproduce.commands, name="reproduce", help="Regenerate a published study.", no_args_is_help=True
)
app.add_typer(bench.commands, name="bench", help="Find, set up and test instruments.", no_args_is_help=True)


def main() -> None:
    # The libraries create many long-lived objects; garbage collection over them is a third of a short run.
    gc.set_threshold(30_000)
    atexit.register(gc.freeze)
    logger = logging.getLogger("hwnoise")
    handler = logging.StreamHandler(sys.stderr)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        app()
    except (HwnoiseError, OSError) as error:
        print_line(f"Error: {error}", to_stderr=True)
        sys.exit(1 if isinstance(error, InstrumentError) else 2)
    except MemoryError as error:
        print_line(f"Error: This job is out of memory; reduce its size. {error}".strip(), to_stderr=True)
        sys.exit(2)
    finally:
        logger.removeHandler(handler)
