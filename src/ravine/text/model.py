"""A trained language model, and what can be asked of it."""

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator

import numpy as np

from ravine.text import files, scoring
from ravine.text.corpus import read_corpus
from ravine.text.folder import Folder
from ravine.text.network import Network
from ravine.text.sampling import Choice, Reader
from ravine.text.scoring import Score
from ravine.text.vocabulary import Vocabulary
from ravine.training.history import History

_MOST_STREAMS = 256


class LanguageModel:
    """Every text is read as if it began a line.

    `history` is that of the run which made the model, if it was trained in this process.
    """

    history: History | None = None

    def __init__(
        self, network: Network, vocabulary: Vocabulary, folder: Folder | None = None
    ) -> None:
        self.network, self.vocabulary, self.folder = network, vocabulary, folder

    def __repr__(self) -> str:
        return self.network.summary(self.vocabulary.unit)

    def sample(self, prompt: str = "", length: int = 500, **options: object) -> str:
        """The prompt and its continuation. The options are those of `samples`."""
        return self.samples(1, prompt, length, **options)[0]  # type: ignore[arg-type]

    def samples(
        self,
        count: int,
        prompt: str = "",
        length: int = 500,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        line: bool = False,
        seed: int | None = None,
    ) -> list[str]:
        """Several samples of `length` tokens at once. With `line`, each stops at its line's end."""
        if count < 1:
            raise ValueError(f"count must be at least 1, not {count}")
        choice, context = Choice(temperature, top_k, top_p), self._context(prompt)
        rng, end, texts = _generator(seed, length), self._end(line), []
        for done in range(0, count, _MOST_STREAMS):
            streams = min(_MOST_STREAMS, count - done)
            rows, unfinished = [], set(range(streams))
            for row in itertools.islice(
                Reader(self.network, context, streams).write(choice, rng), length
            ):
                rows.append(row)
                if line and not (unfinished := {i for i in unfinished if row[i] != end}):
                    break
            columns = zip(*rows, strict=True) if rows else [()] * streams
            texts += [prompt + "".join(self._spelt(ids, prompt, end)) for ids in columns]
        return texts

    def stream(
        self,
        prompt: str = "",
        length: int = 500,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        line: bool = False,
        seed: int | None = None,
    ) -> Iterator[str]:
        """The continuation that `sample` would give, a token at a time."""
        choice, rng = Choice(temperature, top_k, top_p), _generator(seed, length)
        rows = itertools.islice(
            Reader(self.network, self._context(prompt)).write(choice, rng), length
        )
        return self._spelt(itertools.chain.from_iterable(rows), prompt, self._end(line))

    def next(self, text: str, count: int = 10) -> list[tuple[str, float]]:
        """The likeliest next tokens, with their probabilities."""
        if count < 1:
            raise ValueError(f"count must be at least 1, not {count}")
        chances = np.exp(Reader(self.network, self._context(text)).log_probabilities())
        best = np.argsort(-chances, kind="stable")[:count]
        return [(self.vocabulary.tokens[i], float(chances[i])) for i in best]

    def score(self, text: str, window: int | None = None) -> Score:
        """The cost of every token: as one stream, or in disjoint windows from the initial state."""
        return self._score([text], window, "the text")

    def score_file(
        self, paths: files.Paths, window: int | None = None, encoding: str = "utf-8"
    ) -> Score:
        """`score` for files or folders of any size."""
        found = files.find(paths)
        if not found:
            raise ValueError("name a file to score")
        return self._score(files.read(found, encoding), window, str(found[0]))

    def score_lines(self, lines: Iterable[str]) -> Iterator[Score]:
        """Each line on its own, with the line break that ends it."""
        ending, lines = "\n" if "\n" in self.vocabulary.index else "", iter(lines)
        while batch := [line.rstrip("\r\n") + ending for line in itertools.islice(lines, 4096)]:
            if not all(map(self.vocabulary.split, batch)):
                raise ValueError("a line is empty, and this model knows no line break to score")
            sequences = [self.vocabulary.opened(line) for line in batch]
            for ids, costs in zip(sequences, self.costs(sequences), strict=True):
                yield Score(float(costs.sum()), len(costs), self._unseen(ids))

    def score_file_lines(self, paths: files.Paths, encoding: str = "utf-8") -> Iterator[Score]:
        return self.score_lines(files.lines(files.read(files.find(paths), encoding)))

    def costs(self, sequences: list[np.ndarray]) -> list[np.ndarray]:
        """For sequences of token ids, the nats of each token but the first."""
        return scoring.sequence_costs(self.network, sequences)

    def _score(self, pieces: Iterable[str], window: int | None, name: str) -> Score:
        if window is not None and window < 1:
            raise ValueError(f"window must be at least 1, not {window}")
        ids = read_corpus(pieces, self.vocabulary, opened=True).ids
        if len(ids) < 2:
            raise ValueError(f"{name} is empty")
        nats = scoring.window_nats(self.network, ids, window or len(ids))
        return Score(float(nats), len(ids) - 1, self._unseen(ids))

    def _unseen(self, ids: np.ndarray) -> int:
        return len(ids) - int(np.count_nonzero(ids))

    def _context(self, text: str) -> np.ndarray:
        if unseen := self.vocabulary.unseen(text):
            named = ", ".join(map(repr, unseen[:20])) + ", ..." * (len(unseen) > 20)
            warnings.warn(f"the model has never seen {named}", stacklevel=3)
        return self.vocabulary.opened(text)

    def _end(self, line: bool) -> int:
        return self.vocabulary.index.get("\n", -1) if line else -1

    def _spelt(self, ids: Iterable[int], prompt: str, end: int) -> Iterator[str]:
        return self.vocabulary.spell(itertools.takewhile(end.__ne__, ids), prompt)


def load(path: str | os.PathLike[str]) -> LanguageModel:
    """The model in a folder that `train` wrote. Loading runs no code from it."""
    folder = Folder(path)
    return LanguageModel(*folder.load(), folder)


def _generator(seed: int | None, length: int) -> np.random.Generator:
    if length < 0:
        raise ValueError(f"length must not be negative, not {length}")
    return np.random.default_rng(seed if seed is None else seed % 2**64)
