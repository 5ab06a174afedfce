"""Fails when a score is below its floor.

Standard input is a JSON object that gives `[passed, cases]` for each group of cases.
"""

import json
import sys

# In percent.
FLOORS = {
    "healthy": 100,
    "quiet": 99,
    "real-fault": 100,
    "lost": 80,
    "noticed": 95,
    "blind": 85,
    "detached": 97,
    "late": 100,
    "early": 100,
}


def main() -> int:
    scores = json.load(sys.stdin)
    status = 0
    for group, floor in FLOORS.items():
        passed, cases = scores.get(group, (0, 0))
        met = cases > 0 and passed * 100 >= floor * cases
        print(f"{group:10} {passed:5}/{cases:<5} floor {floor:3}%  {'ok' if met else 'BELOW'}")
        status |= not met
    return status


if __name__ == "__main__":
    sys.exit(main())
