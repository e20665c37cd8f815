"""Every released name, argument, flag and option is still there."""

import json
import re
import sys

import pytest
from support.launch import ROOT, launch

# These defaults gave wrong results: in small units, and frames numbered unlike serial PyClaw's.
CORRECTED = {
    "atol=1e-06": "atol=None",
    "atol=1e-09": "atol=None",
    "count_from_zero=False": "count_from_zero=None",
}


def accepts_the_same_calls(released, present):
    def by_position(parameters):
        stars = (at for at, each in enumerate(parameters) if each.startswith("*"))
        return parameters[: next(stars, len(parameters))]

    # No call names *args or **kwargs.
    released, present = (
        [re.sub(r"^(\*+)\w+", r"\1rest", each) for each in parameters]
        for parameters in (released, present)
    )
    released = [each if each in present else CORRECTED.get(each, each) for each in released]
    optional = {each.partition("=")[0]: each for each in present}  # An argument may gain a default.
    released = [optional.get(each, each) for each in released]
    added = set(present) - set(released)
    reach = None if "*rest" in released else len(by_position(released))
    return (
        by_position(present)[:reach] == by_position(released)
        and set(released) - {"*"} <= set(present)
        and all("=" in each or each.startswith("*") for each in added)
    )


@pytest.mark.parametrize(
    ("released", "kept", "broken"),
    [
        (
            "a b=1 * c=2",
            ["a b=1 d=0 * e=0 c=2", "a=0 b=1 * c=2", "a b=1 c=2", "a b=1 *more c=2 **others"],
            ["b=1 a * c=2", "a * b=1 c=2", "a b=2 * c=2", "a b=1", "a b=1 * c=2 d", "a b * c=2"],
        ),
        ("a * b", ["a * b=1"], ["a / * b", "z=0 * b", "a * b c"]),
        ("a *more **others", ["a *args b=1 **kwargs"], ["a b=1 *more **others", "a *more"]),
        ("", ["a=1"], ["a"]),
    ],
)
def test_the_comparison_notices_each_kind_of_break_and_nothing_else(released, kept, broken):
    accepted = [
        each for each in kept + broken if accepts_the_same_calls(released.split(), each.split())
    ]
    assert accepted == kept


def test_programs_written_against_a_release_keep_working():
    released = json.loads((ROOT / "tests/samples/surface.json").read_text())
    present = json.loads(launch(sys.executable, ROOT / "tests/support/surface.py").stdout)
    assert sorted(released.keys() - present.keys()) == []
    changed = {
        name: (parameters, present[name])
        for name, parameters in released.items()
        if parameters is not None and not accepts_the_same_calls(parameters, present[name] or [])
    }
    assert changed == {}
