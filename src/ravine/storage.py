"""Versioned, atomic files of arrays plus settings.

A file is in the safetensors format, with the settings as JSON in its header, so opening one never
runs code. A checksum covers both.
"""

import json
import os
import uuid
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy


class Stored(NamedTuple):
    arrays: dict[str, np.ndarray]
    settings: dict[str, Any]
    version: int


def save(
    path: str | os.PathLike[str],
    kind: str,
    version: int,
    arrays: Mapping[str, np.ndarray],
    settings: Mapping[str, Any],
) -> None:
    """Write a `kind` of thing, such as "forecaster", in that kind's format `version`."""
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    header = {"kind": kind, "version": str(version), "settings": json.dumps(settings)}
    header["checksum"] = _checksum(arrays, header["settings"])
    write_atomically(path, safetensors.numpy.save(arrays, header))


def load(path: str | os.PathLike[str], kind: str, version: int) -> Stored:
    """Read what `save` wrote, in any format version up to `version`."""
    Path(path).open("rb").close()  # safetensors' own errors for this do not name the cause
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            header = file.metadata() or {}
            found = check_format(path, header, kind, version)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a saved {kind}: {error}") from None
    if header.get("checksum") != _checksum(arrays, header.get("settings", "")):
        raise ValueError(f"{path} is damaged or was edited: its checksum does not match")
    return Stored(arrays, json.loads(header["settings"]), found)


def check_format(
    path: str | os.PathLike[str], header: Mapping[str, Any], kind: str, version: int
) -> int:
    """The format version that `header` states, if it is a `kind` that this release can read."""
    if header.get("kind") != kind or not str(header.get("version")).isdecimal():
        holds = f"; it holds a {header['kind']}" if header.get("kind", kind) != kind else ""
        raise ValueError(f"{path} is not a saved {kind}{holds}")
    if (found := int(header["version"])) > version:
        raise ValueError(
            f"{path} has format version {found}, and this ravine reads up to {version}: upgrade it"
        )
    return found


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Whatever stops the write, `path` holds either its old content or all of the new."""
    path = Path(path)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def _checksum(arrays: Mapping[str, np.ndarray], settings: str) -> str:
    total = zlib.crc32(settings.encode())
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), total)
        total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
    return f"{total:08x}"
