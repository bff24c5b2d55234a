import errno
import os

import numpy as np
import pytest

from ravine import storage

ARRAYS = {"w": np.arange(6.0).reshape(2, 3).T, "n": np.array(3), "none": np.zeros((0, 2), "f4")}


@pytest.fixture
def path(tmp_path):
    storage.save(tmp_path / "file", "thing", 2, ARRAYS, {"name": "汉", "size": 100})
    return tmp_path / "file"


def test_round_trip(path):
    arrays, settings, version = storage.load(path, "thing", 3)
    assert (settings, version) == ({"name": "汉", "size": 100}, 2)
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(arrays[name], array, strict=True)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda content: content[:-5], "damaged"),
        (lambda content: b"", "damaged"),
        (lambda content: content[:-1] + b"\x01", "checksum"),
        (lambda content: content.replace(b"100", b"900"), "checksum"),
        (lambda content: content.replace(b'"version":"2"', b'"version":"9"'), "upgrade"),
        (lambda content: content.replace(b"thing", b"model"), "holds a model"),
    ],
)
def test_a_changed_file_is_refused(path, edit, message):
    path.write_bytes(edit(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        storage.load(path, "thing", 2)


def test_a_full_disk_leaves_the_old_file(path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*file"):
        storage.save(path, "thing", 2, {}, {})
    assert storage.load(path, "thing", 2).settings["size"] == 100
    assert list(path.parent.iterdir()) == [path]
