"""`ravine text`: train language models and use them."""

import typer

app = typer.Typer(help="Train a language model on text, and use it.", no_args_is_help=True)
