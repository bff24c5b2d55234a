"""Probes that set a context before a model, and ask for the chance of what follows."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ravine.text.vocabulary import Vocabulary

Costs = Callable[[list[np.ndarray]], list[np.ndarray]]
Case = tuple[str, str]  # a context, and its ending

_CASES = 200
_DISTANCES = 5, 20, 50  # characters
_BRACKETS = "()", "[]", "“”", "「」", "《》", '""'
_WORD = re.compile(r"[^\W\d_]{4,}")
_NEAR = 8  # words
_LIFT = 2  # related words meet this many times more often than by chance
_INVENTED = "blick", "wug", "gorp", "dorf", "plim", "zorb", "frell", "snarp", "trand", "morp"
_SUBJECTS = {"singular": ("he", "she", "it"), "plural": ("they", "we", "you")}


@dataclass(frozen=True)
class Contrast:
    """The mean chance of the endings or, with `controls`, how many times likelier they are."""

    what: str
    cases: Sequence[Case]
    controls: Sequence[Case] = field(default=())

    def measure(self, costs: Costs, vocabulary: Vocabulary) -> float | None:
        if not self.cases:
            return None
        nats = _ending_nats(self.cases, costs, vocabulary)
        if self.controls:
            return float(np.exp(np.mean(_ending_nats(self.controls, costs, vocabulary) - nats)))
        return float(np.exp(-nats).mean())


def of(corpus: str, vocabulary: Vocabulary, rng: np.random.Generator) -> Iterator[Contrast]:
    yield _priming(corpus)
    yield from _closing(corpus, rng)
    yield from _agreement(corpus, vocabulary)


def _priming(corpus: str) -> Contrast:
    """Where one word comes soon before a related one, swap it for the cue of another pair."""
    words = list(_WORD.finditer(corpus[:1_000_000]))
    counts = Counter(word[0] for word in words)
    places = defaultdict(list)
    for i, cue in enumerate(words):
        for target in words[i + 1 : i + _NEAR]:
            if cue[0] != target[0] and target.start() - cue.end() in range(10, 60):
                places[cue[0], target[0]].append((cue, target))
    often = [
        (cue, target)
        for (cue, target), found in places.items()
        if len(found) >= max(5, _LIFT * _NEAR * counts[cue] * counts[target] / len(words))
    ]
    often.sort(key=lambda pair: -(len(places[pair]) ** 2) / (counts[pair[0]] * counts[pair[1]]))
    pairs, cases, controls = often[:_CASES], [], []
    for i, pair in enumerate(pairs):
        cue, target = places[pair][len(places[pair]) // 2]
        before, between = _before(corpus, cue.start()), corpus[cue.end() : target.start()]
        cases.append((before + cue[0] + between, target[0]))
        controls.append((before + pairs[i - len(pairs) // 2][0] + between, target[0]))
    return Contrast("times likelier a word is soon after a related one", cases, controls)


def _closing(corpus: str, rng: np.random.Generator) -> Iterator[Contrast]:
    """The same stretches of plain text, with and without a mark opened at their start."""
    marks = re.escape("".join(_BRACKETS))
    for opening, closing in (tuple(p) for p in _BRACKETS if min(map(corpus.count, p)) >= 20):
        left, right = _spacing(corpus, opening, closing)
        cold = []
        for distance in _DISTANCES:
            stretch = rf"\b([^{marks}\n]{{{distance},{distance + 10}}}?)(?<=\w)\b"
            found = re.findall(rf"\b([^{marks}\n]{{10,20}}){stretch}", corpus)
            chosen = [found[i] for i in rng.permutation(len(found))[:_CASES]]
            cases = [(f"{lead}{left}{inside}", right) for lead, inside in chosen]
            cold += [(lead + inside, right) for lead, inside in chosen]
            yield Contrast(
                f"chance of {closing} about {distance} characters after {opening}", cases
            )
        yield Contrast(f"chance of {closing} with none open", cold)


def _spacing(corpus: str, opening: str, closing: str) -> tuple[str, str]:
    """Some corpora set their marks apart with spaces."""
    spaced = 2 * corpus.count(f" {opening} ") > corpus.count(opening)
    return (f"{opening} ", f" {closing}") if spaced else (opening, closing)


def _agreement(corpus: str, vocabulary: Vocabulary) -> Iterator[Contrast]:
    """A word model cannot spell a new verb, so this is for characters only."""
    for number, subjects in _SUBJECTS.items():
        found = re.finditer(rf"\b(?:{'|'.join(subjects)}) ", corpus[:1_000_000])
        leads = [_before(corpus, each.end()) for each in found][:_CASES]
        verbs = [verb for verb in _INVENTED if verb not in corpus and not vocabulary.unseen(verb)]
        cases = [(lead + verb, "s ") for lead in leads[:: len(leads) // 20 + 1] for verb in verbs]
        yield Contrast(f'chance of "s" on an invented verb after a {number} subject', cases)


def _before(corpus: str, place: int) -> str:
    return corpus[max(0, place - 60) : place]


def _ending_nats(cases: Sequence[Case], costs: Costs, vocabulary: Vocabulary) -> np.ndarray:
    endings = [vocabulary.encode(ending) for _, ending in cases]
    contexts = [vocabulary.opened(context) for context, _ in cases]
    found = costs([np.append(*parts) for parts in zip(contexts, endings, strict=True)])
    return np.array([each[-len(end) :].sum() for each, end in zip(found, endings, strict=True)])
