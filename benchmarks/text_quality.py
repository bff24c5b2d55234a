"""What default training reaches, on the last tenth of each corpus. Takes about half an hour."""

import math

import numpy as np

from benchmarks._harness import Result
from benchmarks._text import corpus, torch_lstm_loss
from ravine.text.ngrams import KneserNey


def quick(data):
    with corpus(data, "tinyshakespeare") as source:
        loss = source.train(seconds=5).score(source.test, window=64).nats_per_token
    yield Result(
        "tinyshakespeare, 5 s, cold windows of 64", loss, "nats", "nanoGPT, CPU recipe", 1.88
    )


def five_minutes(data):
    with corpus(data, "tinyshakespeare") as source:
        loss = source.train(seconds=300).score(source.test).nats_per_token
    yield Result("tinyshakespeare, 5 minutes", loss, "nats", "nanoGPT, A100 recipe", 1.47)


def against_torch(data, names=("wikitext2_valid", "sanguo_yanyi_zh"), rates=(0.003, 0.006, 0.012)):
    for name in names:
        with corpus(data, name) as source:
            model = source.train(seconds=25)
            theirs = {lr: torch_lstm_loss(source, model.vocabulary, lr, 100) for lr in rates}
        lr, loss = min(theirs, key=theirs.get), model.score(source.test).nats_per_token
        yield Result(f"{name}, 25 s", loss, "nats", f"torch LSTM, 100 s, lr {lr}", theirs[lr])


def multiplicative(data):
    """About 150,000 weights each, at the best of three rates, for a short run and a longer one."""
    for steps in 1000, 4000:
        bits = {}
        with corpus(data, "tinyshakespeare") as source:
            for name, size, rate in ("mrnn", 228, 0.01), ("rnn", 326, 0.005):
                options = {"model": name, "size": size, "steps": steps}
                models = (source.train(lr=k * rate, **options) for k in (0.5, 1, 2))
                bits[name] = min(model.score(source.test).bits_per_token for model in models)
        what = f"MRNN on tinyshakespeare, {steps:,} steps"
        yield Result(what, bits["mrnn"], "bits", "RNN of equal size", bits["rnn"])


def words(data):
    with corpus(data, "wikitext2_valid") as source:
        model = source.train(level="word")
    vocabulary = model.vocabulary
    counts = KneserNey(vocabulary.encode(source.training), len(vocabulary), 5)
    theirs = math.exp(np.mean(counts.costs([vocabulary.opened(source.test)])[0]))
    ours = model.score(source.test).perplexity
    yield Result("wikitext2_valid by words, 60 s", ours, "perplexity", "Kneser-Ney 5-gram", theirs)


def hessian_free(data, rates=(0.0007, 0.0014, 0.0028)):
    with corpus(data, "tinyshakespeare") as source:

        def loss(**options):
            return (
                source.train(model="mrnn", seconds=120, **options).score(source.test).nats_per_token
            )

        ours, theirs = loss(optimizer="hf"), {lr: loss(optimizer="adam", lr=lr) for lr in rates}
    lr = min(theirs, key=theirs.get)
    yield Result("MRNN by Hessian-free, 2 minutes", ours, "nats", f"Adam, lr {lr}", theirs[lr])


def run(data):
    for part in quick, words, multiplicative, five_minutes, against_torch, hessian_free:
        yield from part(data)
