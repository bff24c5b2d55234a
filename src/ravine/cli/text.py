"""`ravine text`: train language models and use them."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ravine import text
from ravine.optim.names import NAMES

app = typer.Typer(help="Train a language model on text, and use it.", no_args_is_help=True)

Folder = Annotated[Path, Argument(metavar="DIR", help="A folder that `train` wrote.")]
Encoding = Annotated[str | None, Option(help="Of the text files; UTF-8 by default.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


@app.command()
def train(
    out: Annotated[Path, Option(metavar="DIR", help="The folder to keep the model in.")],
    files: Annotated[
        list[Path] | None, Argument(help="Text files or folders; by default Python's help pages.")
    ] = None,
    model: Annotated[str | None, Option(help="lstm (default), mlstm, gru, mrnn or rnn.")] = None,
    optimizer: Annotated[str | None, Option(help=f"{', '.join(NAMES)}; default muon.")] = None,
    level: Annotated[str | None, Option(help="char (default) or word.")] = None,
    seconds: Annotated[float | None, Option(help="How long to train; 60 by default.")] = None,
    steps: Annotated[int | None, Option(help="A budget in steps, which repeats exactly.")] = None,
    valid: Annotated[Path | None, Option(help="Validation text, if not a held-out part.")] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on with the model in --out, on this text or another.")
    ] = False,
    seed: int = 0,
    device: Annotated[
        str | None, Option(help="Such as cpu or cuda; a GPU if there is one.")
    ] = None,
    encoding: Encoding = None,
    size: Annotated[int | None, Option(help="Hidden units in each layer.")] = None,
    layers: Annotated[int | None, Option(help="Recurrent layers.")] = None,
    factors: Annotated[int | None, Option(help="Of mrnn or mlstm.")] = None,
    vocabulary: Annotated[int | None, Option(help="The most tokens to keep: 50,000.")] = None,
    lr: Annotated[float | None, Option(help="The highest learning rate.")] = None,
    weight_decay: float | None = None,
    dropout: float | None = None,
    batch_size: Annotated[int | None, Option(help="Sequences in a step.")] = None,
    sequence_length: Annotated[int | None, Option(help="Tokens of each in a step.")] = None,
) -> None:
    """Train a model. What you leave out follows from the text and the budget."""
    options: dict[str, Any] = locals() | {"files": files or []}
    try:
        text.train(**options)
    except KeyboardInterrupt as stop:
        if hasattr(stop, "history"):
            print(f"ravine: {stop}; saved in {out}, and --resume goes on", file=sys.stderr)
        raise typer.Exit(130) from None


@app.command()
def sample(
    folder: Folder,
    prompt: Annotated[str, Option(help="The text to continue.")] = "",
    length: Annotated[int, Option(help="Tokens to write.")] = 500,
    temperature: Annotated[float, Option(help="Lower is safer; 0 takes the likeliest.")] = 1.0,
    top_k: Annotated[int | None, Option(help="Draw from the k likeliest tokens.")] = None,
    top_p: Annotated[float, Option(help="Draw from the likeliest that make up this share.")] = 1.0,
    count: Annotated[int, Option("--count", "--samples", "-n", help="How many samples.")] = 1,
    line: Annotated[bool, Option("--line", help="Stop at the end of the line.")] = False,
    seed: int | None = None,
) -> None:
    """Print the prompt, then what the model writes after it."""
    model = text.load(folder)
    options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    options |= {"line": line, "seed": seed}
    if count != 1:
        print(*model.samples(count, prompt, length, **options), sep="\n" if line else "\n\n---\n\n")
        return
    pieces, live = model.stream(prompt, length, **options), sys.stdout.isatty()
    print(prompt, end="")
    for piece in pieces:
        print(piece, end="", flush=live)
    print()


@app.command()
def score(
    folder: Folder,
    file: Annotated[Path, Argument(help="A text file, or a folder of them.")],
    window: Annotated[
        int | None, Option(help="Read windows of this many tokens, each from the initial state.")
    ] = None,
    lines: Annotated[bool, Option("--lines", "--by-line", help="Score each line alone.")] = False,
    as_json: AsJson = False,
    encoding: Encoding = None,
) -> None:
    """Measure how well the model predicts a text. Lower is better."""
    model = text.load(folder)
    if lines and window is not None:
        raise ValueError("give --lines or --window, not both")
    if lines:
        for number, each in enumerate(model.score_file_lines(file, encoding or "utf-8"), 1):
            row = {"line": number} | each.as_dict()
            if number == 1 and not as_json:
                print(*row, sep="\t")
            print(json.dumps(row) if as_json else "\t".join(map(_figure, row.values())))
        return
    result = model.score_file(file, window, encoding or "utf-8").as_dict()
    rows = (f"{name:<15}{_figure(value)}" for name, value in result.items())
    print(json.dumps(result) if as_json else "\n".join(rows))


@app.command("next")
def next_tokens(
    folder: Folder,
    context: Annotated[str, Argument(metavar="TEXT", help="What comes before.")],
    count: Annotated[int, Option("--count", "--top", "-n", help="How many tokens.")] = 10,
    as_json: AsJson = False,
) -> None:
    """Show the likeliest next tokens."""
    likeliest = text.load(folder).next(context, count)
    rows = (f"{chance:7.2%}  {token!r}" for token, chance in likeliest)
    print(json.dumps(dict(likeliest)) if as_json else "\n".join(rows))


@app.command()
def probe(
    folder: Folder,
    corpus: Annotated[
        list[Path] | None, Option("--text", help="The training text, if it has moved.")
    ] = None,
    as_json: AsJson = False,
    encoding: Encoding = None,
    seed: int = 0,
) -> None:
    """Measure what the model has learnt, beside a model that only counts n-grams."""
    report = text.probe(text.load(folder), corpus, encoding=encoding, seed=seed)
    if as_json:
        print(json.dumps(dataclasses.asdict(report)))
        return
    print(f"{'':<60}{'model':>10}  {report.baseline}")
    for each in report.findings:
        print(f"{each.what:<60}{_figure(each.model, 3):>10}  {_figure(each.baseline, 3):>10}")
    print("\ninvented by the model:", *report.invented or ["nothing"])
    print("invented by the baseline:", *report.baseline_invented or ["nothing"])


def _figure(value: float | None, digits: int = 5) -> str:
    return "-" if value is None else str(value) if isinstance(value, int) else f"{value:.{digits}g}"
