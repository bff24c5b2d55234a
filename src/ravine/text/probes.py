"""What a model has learnt, each figure beside that of a model which only counts n-grams."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ravine.text import contrasts, files
from ravine.text.model import LanguageModel
from ravine.text.ngrams import KneserNey
from ravine.text.plan import Plan

_MOST_TOKENS = 5_000_000  # of the corpus, for the baseline and the list of real words
_ORDERS = {"char": 6, "word": 5}
_STREAMS, _LENGTH = 32, 1500

_LETTERS = re.compile(r"[^\W\d_]{2,}")
_AFTER_STOP = re.compile(r"[^\W\d_]{2} ?[.!?]\s+([^\W\d_])")
_WITH_DIGIT = re.compile(r"[\w.,:/-]*\d[\w.,:/-]*")
_NUMBER = re.compile(r"(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?:st|nd|rd|th|s)?|\d+(?:[-/:]\d+)+")
_MONTH = "(?:January|February|March|April|May|June|July|August|September|October|November|December)"
_DAY, _YEAR = r"(?:[1-9]|[12]\d|3[01])(?:st|nd|rd|th)?", r"[12]\d{3}"
_LIKE_DATE = re.compile(rf"\b\d+\w* {_MONTH}\b(?: ?,? \d+)?|\b{_MONTH} \d+\w*(?: ?, \d+)?")
_DATE = re.compile(rf"(?:{_DAY} {_MONTH}|{_MONTH} {_DAY})(?: ?,? {_YEAR})?|{_MONTH} {_YEAR}")


@dataclass(frozen=True)
class Finding:
    """A figure is None where the text gave nothing to measure it on."""

    what: str
    model: float | None
    baseline: float | None


@dataclass(frozen=True)
class Probes:
    findings: list[Finding]
    invented: list[str]  # some of the model's words that the corpus lacks
    baseline_invented: list[str]
    baseline: str  # its name


def probe(
    model: LanguageModel,
    text: files.Paths | None = None,
    *,
    encoding: str | None = None,
    seed: int = 0,
) -> Probes:
    """Measure a model against the `text` that it learnt, which by default is found where it was."""
    vocabulary, ids = model.vocabulary, _corpus(model, text, encoding)
    order, corpus = _ORDERS[vocabulary.level], vocabulary.decode(ids.tolist())
    baseline, rng = KneserNey(ids, len(vocabulary), order), np.random.default_rng(seed)
    counted = baseline.write(vocabulary.start, _STREAMS, _LENGTH, rng)
    samples = [
        model.samples(_STREAMS, length=_LENGTH, seed=seed),
        [vocabulary.decode(row[row > 0].tolist()) for row in counted],
    ]
    known = set(_LETTERS.findall(corpus.lower()))
    # A sample's last word may be cut short.
    texts = ["\n".join(re.sub(r"\w{1,40}\Z", "", each) for each in side) for side in samples]

    findings = [Finding(what, *map(measure, texts)) for what, measure in _of_samples(known)]
    for contrast in contrasts.of(corpus, vocabulary, rng):
        figures = (contrast.measure(side.costs, vocabulary) for side in (model, baseline))
        findings.append(Finding(contrast.what, *figures))
    invented = [
        list(dict.fromkeys(w for w in _LETTERS.findall(each) if w.lower() not in known))[:12]
        for each in texts
    ]
    return Probes(findings, invented[0], invented[1], f"Kneser-Ney {order}-gram")


def _of_samples(known: set[str]) -> Iterator[tuple[str, Callable[[str], float | None]]]:
    yield (
        "sampled words that the corpus has",
        partial(_share, _LETTERS, lambda w: w.lower() in known),
    )
    yield "capitals after a full stop", partial(_share, _AFTER_STOP, str.isupper)
    yield "numbers that are well formed", partial(_share, _WITH_DIGIT, _is_number)
    yield "dates that are well formed", partial(_share, _LIKE_DATE, _DATE.fullmatch)


def _share(candidates: re.Pattern[str], right: Callable[[str], object], text: str) -> float | None:
    found = candidates.findall(text)
    return sum(bool(right(each)) for each in found) / len(found) if found else None


def _is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text.strip(".,:/-")))


def _corpus(model: LanguageModel, text: files.Paths | None, encoding: str | None) -> np.ndarray:
    if model.folder is None:
        raise ValueError("only a model that was trained or loaded can be probed")
    source, vocabulary = Plan.read(model.folder).source, model.vocabulary
    source = replace(source, encoding=encoding or source.encoding)
    if text:
        source = replace(source, files=files.listed(text))
    elif gone := [path for path in source.files if not path.exists()]:
        raise ValueError(f"the training text {gone[0]} is gone: name it with --text")
    return source.read(vocabulary, 0, model.folder.path).ids[:_MOST_TOKENS]
