import errno
import json
import math
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from ravine import text
from ravine.text.learners import Learner
from ravine.training import Interrupted
from tests.text.conftest import sentences

SMALL = {"steps": 20, "size": 24}


def assert_same(first, second):
    assert first.vocabulary.tokens == second.vocabulary.tokens
    weights = first.network.state_dict(), second.network.state_dict()
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_learns_close_to_the_entropy_of_its_language(model):
    fresh = sentences(200, seed=1)
    choices = math.log(4 * 4 * 10) + 0.673 + 0.4 * math.log(28 * 90)  # nats in a sentence
    assert 200 * choices < model.score(fresh).nats < 1.35 * 200 * choices


@pytest.mark.parametrize(
    "options",
    [{"model": name} for name in ("rnn", "mrnn", "mlstm", "gru")]
    + [{"optimizer": name} for name in ("adam", "nesterov", "rmsprop", "adagrad")]
    + [{"optimizer": "hf", "steps": 12, "batch_size": 32}, {"level": "word"}],
    ids=str,
)
def test_every_model_and_optimizer_learns(corpus, tmp_path, options):
    history = text.train(corpus, tmp_path, **{"steps": 60, "size": 32} | options).history
    assert history.validation[-1].loss < 0.7 * history.loss[0]


def test_the_built_in_text_needs_no_file(tmp_path):
    assert "def" in text.train(out=tmp_path, **SMALL).sample("def", 1)


def test_a_seed_gives_one_model(corpus, tmp_path):
    first, again, other = (
        text.train(corpus, tmp_path / str(i), seed=seed, **SMALL)
        for i, seed in enumerate((1, 1, 2))
    )
    assert_same(first, again)
    assert first.score("In Rome") != other.score("In Rome")


@pytest.mark.parametrize(
    "options", [{"dropout": 0.2}, {"optimizer": "hf", "batch_size": 8}], ids=str
)
def test_an_interrupted_run_resumes_exactly(corpus, tmp_path, monkeypatch, options):
    whole = text.train(corpus, tmp_path / "whole", **SMALL, **options)
    after_step = Learner.after_step

    def interrupt(self, history):
        if history.steps == 11:
            signal.raise_signal(signal.SIGINT)
        return after_step(self, history)

    monkeypatch.setattr(Learner, "after_step", interrupt)
    with pytest.raises(Interrupted):
        text.train(corpus, tmp_path / "broken", **SMALL, **options)
    assert text.load(tmp_path / "broken").sample(length=5)
    assert_same(text.train(out=tmp_path / "broken", resume=True), whole)


def test_resume_extends_a_finished_run(corpus, tmp_path):
    first = text.train(corpus, tmp_path, **SMALL)
    assert_same(text.train(corpus, tmp_path, resume=True, **SMALL), first)
    assert text.train(corpus, tmp_path, resume=True, steps=30).history.steps == 30
    assert text.train(corpus, tmp_path, resume=True, seconds=0.05).history.steps > 30
    with pytest.raises(ValueError, match="steps already"):
        text.train(corpus, tmp_path, resume=True, steps=5)
    with pytest.raises(ValueError, match="has size 24, not 32"):
        text.train(corpus, tmp_path, resume=True, size=32)


@pytest.mark.parametrize("new", ["Ünï ÿ\n" * 200, "".join(map(chr, range(0x4E00, 0x5100))) * 9])
def test_goes_on_from_another_text_with_new_symbols(model, tmp_path, new):
    shutil.copytree(model.folder.path, tmp_path / "model")
    (tmp_path / "new.txt").write_text(new + sentences(100), encoding="utf-8")
    grown = text.train(tmp_path / "new.txt", tmp_path / "model", resume=True, steps=40)
    assert grown.vocabulary.tokens[: len(model.vocabulary)] == model.vocabulary.tokens
    assert grown.score(new).unseen == 0 and grown.score(new).nats < 0.6 * model.score(new).nats
    assert grown.score(sentences(20, 1)).nats_per_token < 1


def test_a_folder_that_holds_a_model_is_not_overwritten(corpus, model):
    before = {path: path.read_bytes() for path in model.folder.path.iterdir()}
    with pytest.raises(ValueError, match="already holds a model"):
        text.train(corpus, model.folder.path, **SMALL)
    assert before == {path: path.read_bytes() for path in model.folder.path.iterdir()}


@pytest.mark.parametrize("writes", range(4))
def test_the_model_opens_wherever_the_disk_fills(model, tmp_path, monkeypatch, writes):
    shutil.copytree(model.folder.path, tmp_path / "model")
    (tmp_path / "new.txt").write_text("Ünï ÿ\n" * 200, encoding="utf-8")
    left = iter(range(writes))

    def fsync(_):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        text.train(tmp_path / "new.txt", tmp_path / "model", resume=True, steps=3)
    assert math.isfinite(text.load(tmp_path / "model").score("In Rome").nats)


def test_divergence_keeps_the_last_good_weights(corpus, tmp_path):
    with pytest.warns(RuntimeWarning, match="diverged"):
        model = text.train(corpus, tmp_path, optimizer="sgd", lr=1e4, **SMALL)
    assert model.score(sentences(20)).nats_per_token < math.log(len(model.vocabulary))


@pytest.mark.parametrize(
    ("saved", "encoding"),
    [
        (lambda s: s.replace("\n", "\r\n").encode("utf-8-sig"), None),
        (lambda s: s.replace("\n", "\r").encode("utf-16"), "utf-16"),
    ],
)
def test_a_file_as_windows_saves_it_gives_the_same_model(corpus, tmp_path, saved, encoding):
    (tmp_path / "saved.txt").write_bytes(saved(corpus.read_text()))
    model = text.train(tmp_path / "saved.txt", tmp_path / "a", encoding=encoding, **SMALL)
    assert_same(model, text.train(corpus, tmp_path / "b", **SMALL))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", {}, "too short.* 0 characters"),
        (b"a", {}, "too short"),
        (b"hello world", {}, "too short.* 11 characters"),
        (b"caf\xe9 " * 99, {}, r"in\.txt is not utf-8.*--encoding"),
        (b"a\0" * 99, {}, r"in\.txt is not utf-8.*--encoding"),
        (b"ab" * 99, {"encoding": "utf-9"}, "unknown --encoding"),
        (b"ab" * 99, {"model": "gpt"}, "unknown model"),
        (b"ab" * 99, {"optimizer": "best"}, "unknown optimizer"),
        (b"ab" * 99, {"level": "byte"}, "unknown level"),
        (b"ab" * 99, {"device": "abacus"}, "--device abacus"),
        (b"ab" * 99, {"size": 0}, "size must be"),
        (b"ab" * 99, {"size": 10**6}, "the limit is"),
        (b"ab" * 99, {"factors": 4}, "have factors"),
        (b"ab" * 99, {"dropout": 1.0}, "dropout"),
        (b"ab" * 99, {"batch_size": 10**8}, "the limit is"),
        (b"ab" * 99, {"seconds": 1}, "not both"),
        (b"ab" * 99, {"valid": "missing.txt"}, "does not exist"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(tmp_path, content, options, message):
    (tmp_path / "in.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        text.train(tmp_path / "in.txt", tmp_path / "out", **{"steps": 1} | options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("model.json", lambda b: b[:-9], "damaged"),
        ("model.json", lambda b: b"[1]", "damaged"),
        ("model.json", lambda b: b.replace(b'"version": 1', b'"version": 7'), "upgrade"),
        ("model.json", lambda b: b.replace(b'"size": 48', b'"size": 4800000'), "edited"),
        ("model.json", lambda b: b.replace(b'"R"', b'"Q"'), "edited"),
        ("model.json", lambda b: json.dumps(json.loads(b) | {"tokens": 3}).encode(), "damaged"),
        ("weights.safetensors", lambda b: b[:-9], "damaged"),
    ],
)
def test_a_changed_folder_is_refused(model, tmp_path, name, edit, message):
    shutil.copytree(model.folder.path, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_bytes(edit((tmp_path / name).read_bytes()))
    with pytest.raises(ValueError, match=message):
        text.load(tmp_path)


def test_version_1_still_opens_and_resumes(tmp_path):
    shutil.copytree(Path(__file__).with_name("version-1"), tmp_path, dirs_exist_ok=True)
    assert text.load(tmp_path / "model").score("In Rome").nats == pytest.approx(20.2754, rel=1e-4)
    history = text.train(out=tmp_path / "model", resume=True, steps=12).history
    assert history.steps == 12 and history.seconds[0] == pytest.approx(0.16537255)
