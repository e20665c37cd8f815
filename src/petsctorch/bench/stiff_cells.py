"""integrate_cells against a loop over SciPy's LSODA, at equal error."""

from typing import Any

import numpy as np
import torch
from scipy.integrate import solve_ivp

import petsctorch as pt
from petsctorch.bench import _hires
from petsctorch.bench._table import Table
from petsctorch.bench._timing import time_in_turn

_ATOL_PER_RTOL = 1e-3


def _scipy(starts: np.ndarray, method: str, rtol: float) -> np.ndarray:
    def rhs(_: float, y: np.ndarray) -> list[float]:
        return _hires.rates(y.tolist())  # Python's floats are faster than NumPy's scalars.

    span, atol = (0, _hires.DURATION), rtol * _ATOL_PER_RTOL
    return np.array(
        [solve_ivp(rhs, span, y, method, rtol=rtol, atol=atol).y[:, -1] for y in starts]
    )


def _ours(starts: np.ndarray, rtol: float, **options: Any) -> np.ndarray:
    atol = rtol * _ATOL_PER_RTOL
    return pt.integrate_cells(
        _hires.rhs, starts, _hires.DURATION, rtol=rtol, atol=atol, **options
    ).numpy()


def run(quick: bool) -> list[Table]:
    torch.set_num_threads(1)
    cells, eager_cells, looped = (50, 4, 1) if quick else (100_000, 10_000, 20)
    lsoda_rtol = 1e-3 if quick else 1e-6
    starts = np.array(_hires.START) * np.random.default_rng(0).uniform(0.8, 1.2, (cells, 8))
    sample = starts[:looped]
    exact = _scipy(sample, "LSODA" if quick else "Radau", 1e-11)

    def error(found: np.ndarray) -> float:
        return float(np.median(np.abs(found / exact - 1).max(axis=1)))

    lsoda_error = error(_scipy(sample, "LSODA", lsoda_rtol))
    ladder = lsoda_rtol * 2.0 ** np.arange(5, -12, -1)
    rtol = next(float(rtol) for rtol in ladder if error(_ours(sample, rtol)) <= lsoda_error)
    seconds = time_in_turn(
        {
            "solve_ivp, LSODA": lambda: _scipy(sample, "LSODA", lsoda_rtol),
            "integrate_cells": lambda: _ours(starts, rtol),
            "integrate_cells, eager": lambda: _ours(starts[:eager_cells], rtol, compile=False),
        },
        rounds=1 if quick else 3,
    )
    per_cell = np.array(list(seconds.values())) / [looped, cells, eager_cells]
    errors = [lsoda_error, *(error(_ours(sample, rtol, compile=flag)) for flag in (True, False))]
    columns = (seconds, [looped, cells, eager_cells], [lsoda_rtol, rtol, rtol], errors, per_cell)
    return [
        Table(
            "Stiff cells: HIRES",
            "One thread. Starts vary by 20%. The error is the median over cells of the largest "
            "relative error against Radau at 1e-11; our rtol is the loosest that matches LSODA's.",
            [
                {
                    "solver": name,
                    "cells": count,
                    "rtol": tolerance,
                    "error": found,
                    "microseconds_per_cell": float(1e6 * each),
                    "speedup": float(per_cell[0] / each),
                }
                for name, count, tolerance, found, each in zip(*columns, strict=True)
            ],
        )
    ]
