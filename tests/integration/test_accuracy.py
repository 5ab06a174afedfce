"""The share of cases that must pass, on the captures that the project carries."""

from collections import Counter

import pytest

from benchmarks.accuracy import results

# In percent.
FLOORS = {
    "corpus": {
        **{"healthy": 100, "quiet": 99, "earned": 96, "real-fault": 100, "lost": 80, "noticed": 95},
        **{"blind": 84, "detached": 97, "late": 100, "early": 100},
        **{"burst": 67, "no-model": 83, "cut-off": 100, "honest": 99},
    },
    "wider": {
        **{"healthy": 100, "earned": 98, "real-fault": 100, "lost": 94, "detached": 97},
        **{"burst": 70, "no-model": 90, "cut-off": 100, "honest": 99},
    },
    "holdout": {"healthy": 100, "earned": 96, "lost": 81, "detached": 99, "honest": 97},
    "crossed": {
        **{"healthy": 100, "quiet": 90, "earned": 90, "real-fault": 66, "lost": 84, "noticed": 99},
        **{"detached": 81, "no-model": 79, "cut-off": 100, "honest": 97},
    },
}


@pytest.mark.parametrize("archive", FLOORS)
def test_no_score_is_below_its_floor(archive):
    passed, cases = Counter(), Counter()
    for _, column, passes in results(archive):
        passed[column] += passes
        cases[column] += 1
    scores = {column: 100 * passed[column] / cases[column] for column in FLOORS[archive]}
    assert {c: score for c, score in scores.items() if score < FLOORS[archive][c]} == {}
