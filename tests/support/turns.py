import pytest


def in_turns(cases):
    """Share slow cases among the runs on 1, 2 and 3 ranks, so that each runs once."""
    values = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [
        pytest.param(*each, marks=pytest.mark.on_ranks(at % 3 + 1))
        for at, each in enumerate(values)
    ]
