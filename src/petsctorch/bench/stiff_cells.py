"""integrate_cells against the fastest way to run SciPy's LSODA, at equal error."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from scipy.integrate import odeint, solve_ivp

import petsctorch as pt
from petsctorch.bench import _hires
from petsctorch.bench._mechanism import compile_times
from petsctorch.bench._table import Table
from petsctorch.bench._timing import time_in_turn

_ATOL_PER_RTOL = 1e-3
_SPAN = (0, _hires.DURATION)
_MOST_STEPS = 100_000


class _Rival(NamedTuple):
    advance: Callable[[np.ndarray, float], np.ndarray]  # takes the starts and rtol
    cells: int


def _rates(_: float, y: np.ndarray) -> list[float]:
    return _hires.rates(y.tolist())  # Python's floats are faster than NumPy's scalars.


def _solve_ivp(starts: np.ndarray, rtol: float, method: str = "LSODA") -> np.ndarray:
    atol = rtol * _ATOL_PER_RTOL
    return np.array(
        [solve_ivp(_rates, _SPAN, y, method, rtol=rtol, atol=atol).y[:, -1] for y in starts]
    )


def _odeint(starts: np.ndarray, rtol: float, rates: Any = _rates, **options: Any) -> np.ndarray:
    options |= {"rtol": rtol, "atol": rtol * _ATOL_PER_RTOL, "mxstep": _MOST_STEPS}
    return np.array([odeint(rates, y, _SPAN, tfirst=True, **options)[-1] for y in starts])


def _odeint_rivals(looped: int, together: int) -> dict[str, _Rival]:
    """Return odeint as most call it, and with all that a user of Numba can give it."""
    one_cell, jacobian = numba.njit(_hires.rates), numba.njit(_hires.jacobian)

    @numba.njit
    def rates(_: float, y: np.ndarray) -> np.ndarray:
        out = np.empty_like(y)
        for first in range(0, len(y), 8):
            for at, rate in enumerate(one_cell(y[first : first + 8])):
                out[first + at] = rate
        return out

    @numba.njit
    def bands(t: float, y: np.ndarray) -> np.ndarray:
        out = np.zeros((2 * _hires.REACH + 1, len(y)))
        for first in range(0, len(y), 8):
            block = jacobian(t, y[first : first + 8])
            for i, j in zip(*np.nonzero(block)):  # noqa: B905 - Numba has no strict.
                out[i - j + _hires.REACH, first + j] = block[i, j]
        return out

    def banded(starts: np.ndarray, rtol: float) -> np.ndarray:
        band = {"Dfun": bands, "ml": _hires.REACH, "mu": _hires.REACH}
        return _odeint(starts.reshape(1, -1), rtol, rates, **band).reshape(starts.shape)

    return {
        "odeint": _Rival(_odeint, looped),
        "odeint, compiled, Jacobian": _Rival(partial(_odeint, rates=rates, Dfun=jacobian), looped),
        "odeint, compiled, Jacobian, one banded system": _Rival(banded, together),
    }


def _ours(starts: np.ndarray, rtol: float, **options: Any) -> np.ndarray:
    atol = rtol * _ATOL_PER_RTOL
    return pt.integrate_cells(
        _hires.rhs, starts, _hires.DURATION, rtol=rtol, atol=atol, **options
    ).numpy()


def run(quick: bool) -> list[Table]:
    torch.set_num_threads(1)
    cells, eager_cells, together, looped = (50, 4, 4, 1) if quick else (100_000, 10_000, 200, 20)
    target = 1e-2 if quick else 3e-6
    starts = np.array(_hires.START) * np.random.default_rng(0).uniform(0.8, 1.2, (cells, 8))
    exact = _solve_ivp(starts[:looped], 1e-11, "LSODA" if quick else "Radau")

    def error(found: np.ndarray) -> float:
        return float(np.median(np.abs(found[:looped] / exact - 1).max(axis=1)))

    def loosest(rival: _Rival) -> float:
        # Cells that share steps are tried together; ours are independent.
        sample = starts[: rival.cells if rival.cells == together else looped]
        ladder = (target * 2 ** (step / 2) for step in range(0 if quick else 16, -20, -1))
        return next(rtol for rtol in ladder if error(rival.advance(sample, rtol)) <= target)

    rivals = {"solve_ivp": _Rival(_solve_ivp, looped)} | _odeint_rivals(looped, together)
    baselines = list(rivals)
    rivals["integrate_cells"] = _Rival(_ours, cells)
    rtols = {name: loosest(rival) for name, rival in rivals.items()}
    rivals["integrate_cells, eager"] = _Rival(partial(_ours, compile=False), eager_cells)
    rtols["integrate_cells, eager"] = rtols["integrate_cells"]
    errors = {}

    def advance(name: str) -> None:
        errors[name] = error(rivals[name].advance(starts[: rivals[name].cells], rtols[name]))

    calls = {name: partial(advance, name) for name in rivals}
    seconds = time_in_turn(calls, rounds=1 if quick else 3)
    per_cell = {name: seconds[name] / rival.cells for name, rival in rivals.items()}
    best = min(per_cell[name] for name in baselines)
    rows = [
        {
            "solver": name,
            "cells": rival.cells,
            "rtol": rtols[name],
            "error": errors[name],
            "microseconds_per_cell": 1e6 * per_cell[name],
            "speedup": best / per_cell[name],
        }
        for name, rival in rivals.items()
    ]
    method = (
        "One thread. Starts vary by 20%. The error is the median over 20 cells of the largest "
        f"relative error against Radau at 1e-11; each rtol is the loosest that meets {target:g}. "
        "SciPy's rows are all LSODA, and the speed-up is over the fastest of them."
    )
    return [Table("Stiff cells: HIRES", method, rows), compile_times(quick)]
