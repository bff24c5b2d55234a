"""Text to token ids and back, by characters or by words."""

import itertools
import re
import string
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

UNKNOWN = "<unk>"  # always token 0

_MARKS = re.escape(string.punctuation.replace("_", "")) + "¡«»¿\u2010-\u205e、-〟！-／：-？"
_LETTERS = rf"[^\s{_MARKS}]+"
# Marks are words of their own, except inside a word or number, or where the text is spaced so.
_WORD = re.compile(
    rf"{_LETTERS}(?:(?:['’.-]|(?<=\d)[,:](?=\d)){_LETTERS})*|\n|{UNKNOWN}"
    rf"|(?<!\S)(?:[{_MARKS}]+|['’][a-z]{{1,2}})(?!\S)|\S"
)
_CLOSES, _OPENS = set("\n.,;:!?%)]}”’»"), set("\n([{“‘«$")

Spelling = Callable[[np.ndarray], list[str]]


class Vocabulary:
    """The tokens of a model, in the order of their ids."""

    level: str
    unit: str

    def __init__(self, tokens: Sequence[str] = (UNKNOWN,)) -> None:
        self.tokens = list(tokens)

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def index(self) -> dict[str, int]:
        return {token: i for i, token in enumerate(self.tokens)}

    @property
    def start(self) -> int:
        """What a model reads before any text: a line break, or else the commonest token."""
        return self.index.get("\n", 1)

    def opened(self, text: str) -> np.ndarray:
        """The ids of a text, after `start`."""
        return np.append(self.start, self.encode(text))

    def encode(self, text: str) -> np.ndarray:
        return np.fromiter(map(self.index.get, self.split(text), itertools.repeat(0)), np.int64)

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.spell(ids))

    def unseen(self, text: str) -> list[str]:
        return [token for token in dict.fromkeys(self.split(text)) if token not in self.index]

    def split(self, text: str) -> Sequence[str]:
        raise NotImplementedError

    def spell(self, ids: Iterable[int], after: str = "") -> Iterator[str]:
        """Each token as it is written, following the text `after`."""
        raise NotImplementedError

    def number(self, pieces: Iterable[str]) -> tuple[Iterator[np.ndarray], Spelling]:
        """A code for every token of a long text, known or not, and what turns codes to tokens."""
        raise NotImplementedError


class Characters(Vocabulary):
    level, unit = "char", "characters"

    def split(self, text: str) -> str:
        return text

    def spell(self, ids: Iterable[int], after: str = "") -> Iterator[str]:
        return (self.tokens[i] if i else "\ufffd" for i in ids)

    def number(self, pieces: Iterable[str]) -> tuple[Iterator[np.ndarray], Spelling]:
        codec = f"utf-32-{sys.byteorder[0]}e"
        points = (np.frombuffer(piece.encode(codec, "surrogatepass"), "u4") for piece in pieces)
        return points, lambda codes: list(map(chr, codes))


class Words(Vocabulary):
    level, unit = "word", "words"

    def split(self, text: str) -> list[str]:
        return _WORD.findall(text)

    def spell(self, ids: Iterable[int], after: str = "") -> Iterator[str]:
        for i in ids:
            word = self.tokens[i]
            joined = not after.strip(" ") or after[-1] == " " or after[-1] in _OPENS
            yield word if joined or word in _CLOSES else f" {word}"
            after = word

    def number(self, pieces: Iterable[str]) -> tuple[Iterator[np.ndarray], Spelling]:
        seen: dict[str, int] = defaultdict(itertools.count().__next__)
        words = map(self.split, _cut_between_words(pieces))
        codes = (np.fromiter(map(seen.__getitem__, each), "u4", len(each)) for each in words)
        return codes, lambda codes: list(map(list(seen).__getitem__, codes))


LEVELS: dict[str, type[Vocabulary]] = {"char": Characters, "word": Words}


def _cut_between_words(pieces: Iterable[str]) -> Iterator[str]:
    rest = ""
    for piece in pieces:
        text = rest + piece
        cut = max(text.rfind(" "), text.rfind("\n")) + 1 or len(text)
        yield text[:cut]
        rest = text[cut:]
    yield rest
