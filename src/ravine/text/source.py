"""Where a model's text comes from."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ravine.text import files
from ravine.text.corpus import Corpus, read_corpus
from ravine.text.streams import Split
from ravine.text.vocabulary import Vocabulary

FEWEST_TOKENS = 100


@dataclass(frozen=True)
class Source:
    files: list[Path]  # none for the built-in text
    valid: list[Path]
    encoding: str

    def read(self, vocabulary: Vocabulary, most: int, folder: Path, **options: Any) -> Corpus:
        """The training text, leaving out the model's own folder."""
        pieces = files.read(files.find(self.files, folder), self.encoding)
        corpus = read_corpus(pieces, vocabulary, most, **options)
        if len(corpus.ids) < FEWEST_TOKENS:
            raise ValueError(
                f"{', '.join(map(str, self.files))} is too short to learn from: it has "
                f"{len(corpus.ids)} {vocabulary.unit}, and training needs {FEWEST_TOKENS}"
            )
        return corpus

    def split(self, corpus: Corpus) -> Split:
        if not self.valid:
            return Split(corpus.ids)
        pieces = files.read(files.find(self.valid), self.encoding)
        ids = read_corpus(pieces, corpus.vocabulary, opened=True).ids
        if len(ids) < 2:
            raise ValueError(f"the validation text {self.valid[0]} is empty")
        return Split(corpus.ids, ids)

    def stored(self, folder: Path) -> dict[str, Any]:
        """Paths are kept relative to the model's folder, which works from any directory."""
        named = {"files": self.files, "valid": self.valid}
        paths = {key: [_relative(path, folder) for path in each] for key, each in named.items()}
        return paths | {"encoding": self.encoding}

    @classmethod
    def from_stored(cls, stored: dict[str, Any], folder: Path) -> Self:
        files, valid = ([(folder / p).resolve() for p in stored[key]] for key in ("files", "valid"))
        return cls(files, valid, stored["encoding"])


def _relative(path: Path, folder: Path) -> str:
    path, folder = path.resolve(), folder.resolve()
    return Path(os.path.relpath(path, folder) if path.drive == folder.drive else path).as_posix()
