import collections
import itertools
import math
import re

import numpy as np
import pytest

from ravine import text
from ravine.text import contrasts
from ravine.text.ngrams import KneserNey, _discounts

IDS = np.random.default_rng(0).choice(5, 400, p=[0.5, 0.25, 0.15, 0.1, 0])


def by_definition(context, token, order):
    """Chen and Goodman's recursion, with dictionaries."""
    n, ids = len(context) + 1, IDS.tolist()
    grams = [tuple(ids[i : i + n + (n < order)]) for i in range(len(ids) - n + (n == order))]
    counts = collections.Counter(grams if n == order else (gram[1:] for gram in set(grams)))
    discounts = _discounts(np.array(list(counts.values())))
    after = {gram[-1]: count for gram, count in counts.items() if gram[:-1] == context}
    lower = by_definition(context[1:], token, order) if context else 1 / 5
    if not after:
        return lower
    freed = sum(discounts[min(count, 3)] for count in after.values())
    own = after.get(token, 0) - discounts[min(after.get(token, 0), 3)]
    return (own + freed * lower) / sum(after.values())


def test_kneser_ney_matches_its_definition():
    grams = list(itertools.product(range(5), repeat=3))
    for gram, costs in zip(
        grams, KneserNey(IDS, 5, 3).costs(list(map(np.array, grams))), strict=True
    ):
        expected = [by_definition(gram[:i], gram[i], 3) for i in (1, 2)]
        assert np.exp(-costs) == pytest.approx(expected)


def test_kneser_ney_writes_from_its_own_distribution():
    model = KneserNey(IDS, 5, 3)
    drawn = collections.Counter(map(tuple, model.write(3, 40_000, 2, np.random.default_rng(0))))
    for pair in itertools.product(range(5), repeat=2):
        chance = math.exp(-model.costs([np.array([3, *pair])])[0].sum())
        assert drawn[pair] / 40_000 == pytest.approx(chance, abs=0.008)


def test_probes_find_what_the_language_has(model):
    report = text.probe(model)
    found = {each.what: each for each in report.findings}
    assert found["sampled words that the corpus has"].model > 0.9
    assert found["capitals after a full stop"].model > 0.95
    assert found["dates that are well formed"].model > 0.8
    priming = found["times likelier a word is soon after a related one"]
    assert priming.model > 0.9 and priming.baseline == pytest.approx(1)
    verbs = [each.model for each in report.findings if "invented verb" in each.what]
    assert verbs[0] > 3 * verbs[1]
    assert not set(report.invented) & {"Rome", "sings"}


def test_priming_is_seen_in_a_model_that_has_it(model, corpus):
    def costs(sequences):  # the place that opens a line is certain to close it
        lines = [model.vocabulary.decode(ids.tolist()).split("\n")[-1] for ids in sequences]
        missed = [line.endswith("rs") and not re.match(r"In (\w+) .* \1rs", line) for line in lines]
        return [np.eye(len(s) - 1)[-1] * 3 * m for s, m in zip(sequences, missed, strict=True)]

    priming = next(contrasts.of(corpus.read_text(), model.vocabulary, np.random.default_rng(0)))
    assert 1.5 < priming.measure(costs, model.vocabulary) <= math.exp(3)


def test_probes_leave_blank_what_the_text_lacks(wide_model):
    assert [each.model for each in text.probe(wide_model).findings[2:]] == [None] * 5
