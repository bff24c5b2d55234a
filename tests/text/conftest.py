import random

import pytest

from ravine import text


def sentences(count, seed=0):
    """A little language with agreement, brackets, capitals and dates."""
    rng = random.Random(seed)
    verbs = ["walk", "sing", "jump", "read", "play", "drink", "work", "dream", "grow", "zoom"]
    places = ["Rome", "Lima", "Oslo", "Bern"]
    lines = []
    for _ in range(count):
        subject, verb = rng.choice(["he", "she", "they", "we"]), rng.choice(verbs)
        verb += "s" * (subject in ("he", "she"))
        place = rng.choice(places)
        aside = f" (on {rng.randint(1, 28)} May 19{rng.randint(10, 99)})" * (rng.random() < 0.4)
        lines.append(f"In {place} {subject} {verb} with {place}rs{aside}.\n")
    return "".join(lines)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text(sentences(600)[:20_000])
    return path


@pytest.fixture(scope="session")
def model(corpus, tmp_path_factory):
    return text.train(corpus, tmp_path_factory.mktemp("model"), steps=250, size=48)


@pytest.fixture(scope="session")
def wide_corpus(tmp_path_factory):
    """1,500 Chinese characters of falling frequency, each always followed by the same mark."""
    rng, path = random.Random(0), tmp_path_factory.mktemp("corpus") / "wide.txt"
    codes = rng.choices(range(1500), [1 / (i + 50) for i in range(1500)], k=12_000)
    path.write_text("".join(chr(0x4E00 + i) + "，。\n"[i % 3] for i in codes), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def wide_model(wide_corpus, tmp_path_factory):
    options = {"steps": 60, "size": 32, "layers": 2, "model": "mlstm", "factors": 20}
    return text.train(wide_corpus, tmp_path_factory.mktemp("model"), **options)
