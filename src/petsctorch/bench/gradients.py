"""Gradients through simulations, against a forward solve, torchdiffeq and diffrax."""

import importlib.util
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from petsctorch.bench._launch import in_new_process, in_this_process
from petsctorch.bench._table import Table

_OURS = "petsctorch.bench._gradient_ours"
_TARGET, _PATIENCE_SECONDS = 1e-4, 3.0
_ONE_THREAD = {
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NPROC"), "1"),
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false",
    "JAX_PLATFORMS": "cpu",
}
_FIXED = "-ts_adapt_type none"
_EXPLICIT = "-ts_type rk -ts_rk_type"


class _Entry(NamedTuple):
    """`setting` is the step if that is fixed, and else rtol: about the loosest that is accurate.

    Our `form` is PETSc's options. A rival's is its method; for diffrax, also how it steps or
    its linear solver, and its checkpoints, which suffice for all steps but Euler's.
    """

    package: str
    label: str
    form: str
    setting: float


# The forms that were fastest in a search. The reference is ours, with a far smaller error.
_RACES = {
    "Robertson": [
        _Entry("petsctorch", "integrate_cells", "", 1e-2),
        _Entry("diffrax", "Kvaerno5, Cramer's rule", "Kvaerno5 Cramer 32", 0.2),
        _Entry("torchdiffeq", "euler, fixed", "euler", 1.5e-4),
    ],
    "Brusselator": [
        _Entry("petsctorch", "trajectory", "", 1e-4),
        _Entry("diffrax", "KenCarp3, FFT, fixed", "KenCarp3 FFT 64 fixed", 0.04),
        _Entry("diffrax", "Euler, fixed", "Euler fixed 2000", 1.4e-4),
        _Entry("torchdiffeq", "euler, fixed", "euler", 1.4e-4),
    ],
    "Gray-Scott": [
        _Entry("petsctorch", "rk 3, fixed", f"{_EXPLICIT} 3 {_FIXED}", 1.4),
        _Entry("diffrax", "Bosh3, fixed", "Bosh3 fixed 256", 1.4),
        _Entry("torchdiffeq", "rk4, fixed", "rk4", 1.5),
    ],
}


def run(quick: bool) -> list[Table]:
    with mock.patch.dict(os.environ, _ONE_THREAD):
        if quick:  # Ours alone, since diffrax takes as long to compile at any size.
            costs, memory = _costs(in_this_process, 16, rounds=1), _memory(in_this_process, 16, 10)
            races = _race(in_this_process, "Gray-Scott", _RACES["Gray-Scott"][:1], 16)
        else:
            costs, memory = _costs(in_new_process, 256, 2), _memory(in_new_process, 96, 10_000)
            races = [row for each in _RACES.items() for row in _race(in_new_process, *each, 128)]
    return [
        Table(
            "A gradient in forward solves",
            "Gray-Scott on 256² points until t = 100, by a field of feed rates, at the default "
            "tolerance, on one rank and thread. The gradient's time includes its forward pass.",
            costs,
        ),
        Table(
            "Against torchdiffeq and diffrax",
            "The loss and its gradient by fields of parameters on 128² points, in CPU seconds on "
            "one thread, without compiling. Each solver has the loosest rtol or step for which the "
            f"gradient's relative error is below {_TARGET:g}. The speed-up is over the best rival.",
            races,
        ),
        Table(
            "Memory",
            "The rise in peak RSS, in states, for Gray-Scott on 96² points with fixed steps.",
            memory,
        ),
    ]


def _costs(call: Any, n: int, rounds: int) -> list[dict[str, Any]]:
    forms = {"default": "", "rk 5dp": f"{_EXPLICIT} 5dp"}
    return [
        {"method": label} | call(_OURS, "cost", name="Gray-Scott", n=n, form=form, rounds=rounds)
        for label, form in forms.items()
    ]


def _memory(call: Any, n: int, most_steps: int) -> list[dict[str, Any]]:
    euler = "rk 1fe", f"{_EXPLICIT} 1fe {_FIXED}"
    runs = [("default", _FIXED, min(20, most_steps)), (*euler, most_steps)]
    return [
        {"method": label, "steps": steps}
        | call(_OURS, "memory", name="Gray-Scott", n=n, form=form, steps=steps)
        for label, form, steps in runs
    ]


def _race(call: Any, name: str, entries: list[_Entry], n: int) -> list[dict[str, Any]]:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "reference.npy"))
        form, rtol = (f"{_EXPLICIT} 5dp", 1e-9) if _FIXED in entries[0].form else ("", 1e-6)
        call(_OURS, "save_reference", name=name, n=n, form=form, rtol=rtol, path=path)
        for package, label, form, setting in entries:
            row: dict[str, Any] = {"problem": name, "package": package, "method": label}
            if importlib.util.find_spec(package) is None:
                rows.append(row | {"note": f"not timed: pip install {package}"})
                continue
            module = _OURS if package == "petsctorch" else f"petsctorch.bench._gradient_{package}"
            goal = {"setting": setting, "reference": path, "target": _TARGET}
            goal |= {"patience": _PATIENCE_SECONDS} if package == "torchdiffeq" else {}
            rows.append(row | call(module, "race", name=name, n=n, form=form, **goal))
    timed = [row for row in rows if "seconds" in row]
    if rivals := [row["seconds"] for row in timed if row["package"] != "petsctorch"]:
        for row in timed:
            row["speedup"] = min(rivals) / row["seconds"]
    return rows
