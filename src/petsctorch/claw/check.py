"""`petsctorch claw --check`: compare the set-up and the first steps with a run on one rank."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from petsctorch.claw import slabs
from petsctorch.claw.state import State, stored
from petsctorch.runtime.output import say_on_stderr
from petsctorch.runtime.together import failing_together

_STEPS = 3
# Relative to the largest value. A sum over ranks, or an implicit source's solve, rounds otherwise.
_TOLERANCE = 1e-9


class Check:
    """Looks at the state before each of the first steps, and after them.

    The run on one rank saves what it sees in `folder`, and ends. The other run compares, on the
    first of the ranks that share the state, which alone needs the folder.
    """

    def __init__(self, folder: Path | None, *, is_reference: bool) -> None:
        self.folder, self.is_reference = folder or Path(), is_reference
        self._steps = self._looks = 0
        self.is_done = False

    def look(self, solver: Any, state: State, *, before_step: bool) -> None:
        """Save or compare a state. Raise ValueError on all ranks if it differs. Collective."""
        if self.is_done:
            return
        when = f"after step {self._steps}" if self._steps else "at set-up"
        stem = self.folder / str(self._looks)
        self._looks += 1
        self.is_done = self._steps == _STEPS
        self._steps += before_step
        if self.is_reference:
            _save(stem, solver, state)
            if self.is_done:
                os._exit(0)  # No handler of the script's may go on, or write a result.
            return
        comm = state.patch.partition.comm
        findings = _differences(stem, solver, state)
        with failing_together(comm):
            if findings:
                raise ValueError("\n  ".join([f"--check: {when}, unlike on one rank,", *findings]))
        if self.is_done and comm.rank == 0:
            self.conclude()

    def conclude(self) -> None:
        """Say what has been compared."""
        compared = f"the set-up and {self._steps - (self._steps > _STEPS)} step(s) equal one rank's"
        say_on_stderr(
            f"petsctorch claw: --check: {compared if self._looks else 'no step to check'}"
        )


current: Check | None = None


def start(folder: Path | None, *, is_reference: bool) -> Check:
    """Have every solver show its first steps to a new check."""
    global current
    current = Check(folder, is_reference=is_reference)
    return current


def _settings(solver: Any, state: State) -> dict[str, Any]:
    """Return the numbers and names that decide a step, as JSON would give them back."""
    patch, plain = state.patch, (int, float, str, np.integer, np.floating, np.bool_)
    found = {"the time": state.t, "the grid": [patch.num_cells_global, patch.lower_global]}
    found |= {"the cells' size": patch.delta, "index_capa": state.index_capa}
    for pattern, values in (
        ("solver.{}", vars(solver)),
        ("problem_data[{!r}]", state.problem_data),
    ):
        for name, value in values.items():
            if isinstance(value, plain) and not str(name).startswith("_"):
                found[pattern.format(name)] = value
    return json.loads(json.dumps(found, default=np.generic.item))


def _arrays(state: State) -> list[str]:
    return ["q", "aux"] if state.num_aux else ["q"]


def _save(stem: Path, solver: Any, state: State) -> None:
    for name in _arrays(state):
        np.save(f"{stem}.{name}.npy", stored(state, name))
    stem.write_text(json.dumps(_settings(solver, state)))


def _differences(stem: Path, solver: Any, state: State) -> list[str]:
    """Return a line for each thing that differs, on rank 0. Collective."""
    comm, findings = state.patch.partition.comm, []
    settings = comm.gather(_settings(solver, state))
    expected: dict[str, np.ndarray] = {}
    if settings is not None and not stem.exists():
        findings.append("the script is still stepping")
    elif settings is not None:
        findings += _other_settings(json.loads(stem.read_text()), settings)
        for path in stem.parent.glob(f"{stem.name}.*.npy"):
            expected[path.suffixes[0][1:]] = np.load(path, mmap_mode="r")
    for name in _arrays(state):
        findings += _other_cells(state, name, expected.get(name))
    return findings


def _other_settings(expected: dict[str, Any], ranks: list[dict[str, Any]]) -> Iterator[str]:
    for name, value in expected.items():
        for rank, settings in enumerate(ranks):
            if not _is_close(found := settings.get(name), value):
                yield f"{name} is {found!r} on rank {rank}, not {value!r}"
                break


def _is_close(found: Any, expected: Any) -> bool:
    if isinstance(found, float) and isinstance(expected, float):
        return bool(np.isclose(found, expected, rtol=_TOLERANCE, atol=0, equal_nan=True))
    return found == expected


def _other_cells(state: State, name: str, expected: np.ndarray | None) -> list[str]:
    """Compare q or aux a slab at a time. Collective; only rank 0 has `expected`."""
    partition, array, findings = state.patch.partition, stored(state, name), []
    if expected is not None and expected.shape != (shape := (len(array), *partition.sizes)):
        findings, expected = [f"{name} has the shape {shape}, not {expected.shape}"], None
    counts, examples = np.zeros(len(array), int), {}
    scales = [] if expected is None else [_largest(field) for field in expected]
    for box in slabs.slab_boxes(partition.sizes, len(array)):
        slab = slabs.gather(partition, array, box)
        if slab is None or expected is None:
            continue
        for field, (found, wanted) in enumerate(
            zip(slab, expected[slabs.in_whole(box)], strict=True)
        ):
            allowed = _TOLERANCE * max(scales[field], _TOLERANCE * max(scales))
            differs = ~np.isclose(found, wanted, rtol=0, atol=allowed, equal_nan=True)
            counts[field] += differs.sum()
            if differs.any() and field not in examples:
                at = np.unravel_index(differs.argmax(), differs.shape)
                cell = tuple(int(i + start) for i, (start, _) in zip(at, box, strict=True))
                examples[field] = f"cell {cell} has {found[at]}, not {wanted[at]}"
    return findings + [
        f"{name}[{field}] differs in {counts[field]} cell(s): {example}"
        for field, example in sorted(examples.items())
    ]


def _largest(field: np.ndarray) -> float:
    return float(np.nan_to_num(max(np.fmax.reduce(field, None), -np.fmin.reduce(field, None))))
