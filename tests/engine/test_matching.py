"""The searches behind drafts, against the same written out a token at a time."""

import random

import numpy as np
import pytest

from serve_app.engine.decoding import context
from serve_app.engine.decoding.context import ContextIndex
from serve_app.engine.decoding.matching import Guess, longest_matches


def match_length(tokens, end, history):
    most = min(end, len(history), 32)
    return next((length for length in range(most) if tokens[end - 1 - length] != history[-1 - length]), most)


@pytest.mark.parametrize("seed", range(30))
def test_the_longest_matches_are_found_among_few_places_or_many(seed):
    rng = random.Random(seed)
    weights = rng.choice([[1] * 40, [1, 1], [60, 1]])
    tokens, history = (rng.choices(range(len(weights)), weights, k=rng.choice([1, 20, 600])) for _ in range(2))
    lengths = {end: match_length(tokens, end, history) for end in range(1, len(tokens) + 1)}
    longest = max(lengths.values())
    expected = [end for end, length in lengths.items() if length == longest > 0]
    ends, length = longest_matches(np.array(tokens), np.array(history))
    assert ends.tolist() == expected
    assert length == longest


@pytest.mark.parametrize("seed", range(20))
def test_a_context_goes_on_from_a_longest_match_of_its_own_end(seed, monkeypatch):
    monkeypatch.setattr(context, "_MOST_UNINDEXED", 20)
    rng = random.Random(seed)
    vocabulary = [0, 262_143, *range(1, rng.choice([2, 30]))]
    text = rng.choices(vocabulary, k=rng.choice([1, 2, 50]))
    found = ContextIndex(text, 300)
    for _ in range(20):
        lengths = {end: match_length(text, end, text) for end in range(1, len(text))}
        assert found.matched == max(lengths.values(), default=0)
        if found.matched:
            ends = [end for end, length in lengths.items() if length == found.matched]
            assert found.continuation(9).tolist() in [(text[end:] * 9)[:9] for end in ends]
        written = rng.choice([rng.choices(vocabulary), text[rng.randrange(len(text)) :][:10]])
        text = text + written
        found.extend(written)


def test_of_equal_matches_the_latest_is_taken():
    for text in ([7, 1, 2, 7, 3, 4, 7], [5, 7, 1, 5, 7, 3, 4, 5, 7]):
        assert ContextIndex(text, 9).continuation(2).tolist() == [3, 4]


@pytest.mark.parametrize("seed", range(30))
def test_a_guess_follows_many_tokens_as_it_would_one_at_a_time(seed):
    rng = random.Random(seed)
    expected = rng.choices(range(6), k=80)
    at_once = Guess(expected)
    one_by_one = Guess(expected)
    for _ in range(8):
        start = rng.randrange(80)
        written = rng.choices(range(8), k=rng.randrange(6)) + expected[start : start + rng.randrange(20)]
        assert at_once.follow(written) == sum(one_by_one.follow([token]) for token in written)
        assert at_once.rest.tolist() == one_by_one.rest.tolist()
        assert at_once.is_aligned == one_by_one.is_aligned
