"""The command line. Commands import the library inside their bodies, which keeps --help quick."""

import logging
import sys
import warnings

import typer

from ravine.cli import compare, forecast, text

app = typer.Typer(
    help="Train the networks that plain gradient descent cannot.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(text.app, name="text")
app.command()(forecast.forecast)
app.command()(compare.compare)


def main() -> None:
    """Run the command line. A ValueError or OSError is the user's to mend, and gets one line."""
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    warnings.formatwarning = lambda message, *_, **__: f"ravine: {message}\n"
    log = logging.getLogger("ravine")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    try:
        app()
    except (ValueError, OSError) as error:
        sys.exit(f"ravine: {' '.join(str(error).splitlines())}")
