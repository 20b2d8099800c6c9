"""The searches behind drafts, against the same written out a token at a time."""

import random

import numpy as np
import pytest

from serve_app.engine.decoding.matching import Guess, latest_longest_match, longest_matches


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
    ends, length = longest_matches(np.array(tokens), history)
    assert (ends.tolist(), length) == (expected, longest)
    assert latest_longest_match(np.array(tokens), np.array(history)) == (max(expected, default=0), longest)


@pytest.mark.parametrize("seed", range(30))
def test_a_guess_follows_many_tokens_as_it_would_one_at_a_time(seed):
    rng = random.Random(seed)
    expected = rng.choices(range(6), k=80)
    at_once, one_by_one = Guess(expected), Guess(expected)
    for _ in range(8):
        start = rng.randrange(80)
        written = rng.choices(range(8), k=rng.randrange(6)) + expected[start : start + rng.randrange(20)]
        assert at_once.follow(written) == sum(one_by_one.follow([token]) for token in written)
        assert (at_once.rest.tolist(), at_once.is_aligned) == (one_by_one.rest.tolist(), one_by_one.is_aligned)
