"""A text of any size as token ids on disk."""

import tempfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ravine.text.vocabulary import Vocabulary


@dataclass
class Corpus:
    ids: np.ndarray  # memory-mapped, in the smallest type that holds them
    vocabulary: Vocabulary
    counts: np.ndarray  # of each token
    digest: int  # tells one text from another


def read_corpus(
    pieces: Iterable[str],
    vocabulary: Vocabulary,
    most: int = 0,
    *,
    opened: bool = False,
    seen: int | None = None,
) -> Corpus:
    """Encode a text in one reading, so that it may come from a pipe.

    The vocabulary gains the text's new tokens, commonest first, until it holds `most`, unless
    the text has the digest `seen`. With
    `opened`, the ids begin with the vocabulary's `start`.
    """
    numbered, spell = vocabulary.number(pieces)
    counts, parts, digest = np.zeros(0, np.int64), [], 0
    with tempfile.TemporaryFile() as first, tempfile.TemporaryFile() as second:
        for codes in filter(len, numbered):
            before, counts = counts, np.bincount(codes, minlength=len(counts))
            counts[: len(before)] += before
            codes = codes.astype(np.min_scalar_type(len(counts) - 1))
            first.write(codes.data)
            digest = zlib.crc32(codes.data, digest)
            parts.append((codes.dtype, codes.nbytes))

        present = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        tokens = spell(present)
        digest = zlib.crc32(" ".join(tokens).encode(errors="replace"), digest)
        vocabulary = _grown(vocabulary, tokens, 0 if digest == seen else most)
        table = np.zeros(len(counts), np.min_scalar_type(len(vocabulary) - 1))
        table[present] = [vocabulary.index.get(token, 0) for token in tokens]

        first.seek(0)
        if opened:
            second.write(np.array(vocabulary.start, table.dtype).data)
        for dtype, size in parts:
            second.write(table.take(np.frombuffer(first.read(size), dtype)).data)
        second.flush()
        # The mapping outlives the file, which the system deletes when both are gone.
        ids = np.asarray(np.memmap(second, table.dtype, "r")) if parts else table
    return Corpus(ids, vocabulary, np.bincount(table, counts, len(vocabulary)), digest)


def _grown(vocabulary: Vocabulary, tokens: list[str], most: int) -> Vocabulary:
    new = [token for token in tokens if token not in vocabulary.index]
    return type(vocabulary)(vocabulary.tokens + new[: max(0, most - len(vocabulary))])
