"""Text files, read a piece at a time."""

import codecs
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_PIECE = 1 << 20  # characters


def listed(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(p) for p in paths]


def find(paths: Paths, skip: Path | None = None) -> list[Path]:
    """The files named, with each folder replaced by its files, but for hidden ones and `skip`."""
    files: list[Path] = []
    for path in listed(paths):
        if not path.exists():
            raise ValueError(f"{path} does not exist")
        inside = list(_walk(path, skip and skip.resolve())) if path.is_dir() else [path]
        if not inside:
            raise ValueError(f"the folder {path} holds no files")
        files += inside
    return files


def read(files: list[Path], encoding: str = "utf-8") -> Iterator[str]:
    """The files as one text, each starting on a new line; the built-in text if there are none."""
    if not files:
        from pydoc_data.topics import topics

        # Several topics quote one another in full; repeats would leak into the validation text.
        yield "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    ending = "\n"
    for path in files:
        if ending != "\n":
            yield (ending := "\n")
        for piece in _read(path, encoding):
            yield piece
            ending = piece[-1]


def lines(pieces: Iterable[str]) -> Iterator[str]:
    rest = ""
    for piece in pieces:
        *whole, rest = (rest + piece).split("\n")
        yield from whole
    if rest:
        yield rest


def _read(path: Path, encoding: str) -> Iterator[str]:
    advice = f"{path} is not {encoding} text; name its encoding with --encoding"
    try:
        with path.open(encoding=encoding) as file:
            piece = file.read(_PIECE).removeprefix(codecs.BOM_UTF8.decode())
            while piece:
                if "\0" in piece:
                    raise ValueError(f"{advice} (it holds NUL characters, as UTF-16 does)")
                yield piece
                piece = file.read(_PIECE)
    except UnicodeError:
        raise ValueError(advice) from None
    except LookupError:
        raise ValueError(f"unknown --encoding {encoding!r}") from None


def _walk(folder: Path, skip: Path | None) -> Iterator[Path]:
    for path in sorted(folder.rglob("*")):
        hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.is_file() and not hidden and path.resolve().parent != skip:
            yield path
