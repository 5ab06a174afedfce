"""The share of cases that must pass, on the captures that the project carries."""

from collections import Counter

import pytest

from benchmarks.accuracy import results

# In percent.
FLOORS = {
    "corpus": {
        **{"healthy": 100, "quiet": 99, "real-fault": 100, "lost": 80, "noticed": 95},
        **{"blind": 85, "detached": 97, "late": 100, "early": 100},
    },
    "holdout": {"healthy": 99, "lost": 68, "detached": 94},
}


@pytest.mark.parametrize("archive", FLOORS)
def test_no_score_is_below_its_floor(archive):
    passed, cases = Counter(), Counter()
    for _, column, passes in results(archive):
        passed[column] += passes
        cases[column] += 1
    scores = {column: 100 * passed[column] / cases[column] for column in FLOORS[archive]}
    assert {c: score for c, score in scores.items() if score < FLOORS[archive][c]} == {}
