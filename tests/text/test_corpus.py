import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ravine.text import files
from ravine.text.corpus import read_corpus
from ravine.text.streams import Split
from ravine.text.vocabulary import Characters, Words

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@quick
@given(st.lists(st.text(), min_size=1))
def test_characters_survive_any_cutting(pieces):
    corpus, whole = read_corpus(pieces, Characters(), 50_000), "".join(pieces)
    assert corpus.vocabulary.decode(corpus.ids) == whole
    np.testing.assert_array_equal(corpus.ids, corpus.vocabulary.encode(whole))
    assert list(corpus.counts[1:]) == sorted(map(whole.count, set(whole)), reverse=True)


@quick
@given(st.text("ab1 ,.'\n(é-", max_size=60), st.integers(0, 60))
def test_words_lose_nothing_but_spaces_wherever_a_piece_ends(whole, cut):
    corpus = read_corpus([f" {whole[:cut]}", whole[cut:]], Words(), 50_000)
    words = [corpus.vocabulary.tokens[i] for i in corpus.ids]
    assert words == Words().split(whole) and "".join(words) == whole.replace(" ", "")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("Don't go, (he said).\n", ["Don't", "go", ",", "(", "he", "said", ")", ".", "\n"]),
        ("It cost $1,200.50 at 9:30!", ["It", "cost", "$", "1,200.50", "at", "9:30", "!"]),
        ("हिन्दी भाषा", ["हिन्दी", "भाषा"]),
    ],
)
def test_words_split_and_join(line, words):
    corpus = read_corpus([line], Words(), 100)
    assert Words().split(line) == words and corpus.vocabulary.decode(corpus.ids) == line


def test_text_that_is_spaced_already_keeps_its_tokens():
    line = "the <unk> 's well @-@ known ... end"
    assert Words().split(line) == line.split()


def test_a_capped_vocabulary_keeps_the_commonest():
    corpus = read_corpus(["c b a b a a <unk>"], Words(), 3)
    assert corpus.vocabulary.tokens == ["<unk>", "a", "b"]
    assert list(corpus.ids) == [0, 2, 1, 2, 1, 1, 0] and list(corpus.counts) == [2, 3, 2]


@pytest.mark.parametrize(("symbols", "dtype"), [(255, np.uint8), (256, np.uint16)])
def test_ids_take_the_smallest_type(symbols, dtype):
    pieces = [chr(0x4E00 + i) for i in range(symbols)]
    assert read_corpus(pieces, Characters(), 50_000).ids.dtype == dtype


def test_a_folder_is_its_visible_files_in_order(tmp_path):
    for name in "b.txt", "a/z.md", ".git/config", "out/model.json":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert "".join(files.read(files.find(tmp_path, tmp_path / "out"))) == "a/z.md\nb.txt"


@pytest.mark.parametrize("length", [100, 5_333, 400_001])
def test_training_and_validation_text_never_overlap(length):
    split = Split(np.arange(length))
    training = split.windows(np.array([0]), split.tokens)
    assert sorted([*training.ravel(), *split.validation.ravel()]) == list(range(length))
