"""Decide whether a solver's step runs on the torch kernels, and say why not. Loads no torch."""

import sys
import warnings
from dataclasses import dataclass
from typing import Any

from clawpack import riemann

from petsctorch.claw import compiled
from petsctorch.claw.riemann.contract import RiemannSolver
from petsctorch.runtime import solo
from petsctorch.runtime.output import say_on_stderr


@dataclass
class Defaults:
    """What `petsctorch claw` has been told for all solvers."""

    uses_torch: bool = False
    device: str = "cpu"


@dataclass(frozen=True)
class Twin:
    """The torch solver, in `claw.riemann`, that computes what one of Clawpack's does."""

    home: str
    num_eqn: int
    num_waves: int
    num_aux: int = 0
    # Why Clawpack's transverse solver cannot be matched, if it cannot.
    transverse_fault: str | None = None


_ADVECTION, _BURGERS = Twin("advection.advection", 1, 1), Twin("burgers.burgers", 1, 1)
TWINS = {
    "advection_1D": _ADVECTION,
    "advection_1D_ptwise": _ADVECTION,
    "advection_2D": _ADVECTION,
    "advection_color_1D": Twin("advection.advection_in_cells", 1, 1, 1),
    "vc_advection_2D": Twin("advection.advection_on_faces", 1, 1, 2),
    "vc_advection_3D": Twin("advection.advection_on_faces", 1, 1, 3),
    "burgers_1D": _BURGERS,
    "burgers_2D": _BURGERS,
    "burgers_3D": _BURGERS,
    "acoustics_1D": Twin("acoustics.acoustics", 2, 2),
    "acoustics_1D_ptwise": Twin("acoustics.acoustics", 2, 2),
    "acoustics_2D": Twin("acoustics.acoustics", 3, 2),
    "acoustics_2D_ptwise": Twin("acoustics.acoustics", 3, 2),
    "acoustics_variable_1D": Twin("acoustics.acoustics_by_impedance", 2, 2, 2),
    "vc_acoustics_2D": Twin("acoustics.acoustics_by_density", 3, 2, 2),
    "vc_acoustics_3D": Twin("acoustics.acoustics_by_impedance", 4, 2, 2),
    "shallow_roe_with_efix_1D": Twin("shallow.shallow_roe_with_efix", 2, 2),
    "shallow_roe_with_efix_2D": Twin("shallow.shallow_roe_with_efix", 3, 3),
    "shallow_bathymetry_fwave_1D": Twin("shallow.shallow_bathymetry", 2, 2, 1),
    "shallow_bathymetry_fwave_2D": Twin(
        "shallow.shallow_bathymetry", 3, 3, 1, "reads memory that it has not set"
    ),
    "euler_with_efix_1D": Twin("euler.euler_roe", 3, 3),
    "euler_4wave_2D": Twin("euler.euler_roe", 4, 4),
    "euler_5wave_2D": Twin("euler.euler_roe_with_tracer", 5, 5),
    "euler_3D": Twin("euler.euler_roe", 5, 3),
    "euler_hlle_1D": Twin("euler.euler_hlle", 3, 2),
    "euler_hlle_2D": Twin("euler.euler_hlle", 4, 2, 0, "does not exist"),
}

defaults = Defaults()
_said: set[str] = set()


def name_of(rp: Any) -> str:
    return getattr(rp, "__name__", repr(rp)).rpartition(".")[2]


def twin_of(rp: Any) -> Twin | None:
    """Return the stand-in for one of Clawpack's own modules; a user's may have the same name."""
    is_clawpacks = compiled.is_compiled(rp) and rp is getattr(riemann, name_of(rp), None)
    return TWINS.get(name_of(rp)) if is_clawpacks else None


def is_asked_for(solver: Any) -> bool:
    """Say whether the solver, its Riemann solver or the command line asks for torch kernels."""
    if solver.kernel_language == "Torch" or isinstance(solver.rp, RiemannSolver):
        return True
    return defaults.uses_torch or str(solver.device).lower() != "cpu"


def plain_language(solver: Any) -> str:
    """Return the kernel language in which PyClaw itself is to see the solver."""
    if isinstance(solver.rp, RiemannSolver):
        return "Fortran"  # The only one that it sets up in every dimension.
    if solver.kernel_language == "Torch":
        return "Python" if callable(solver.rp) else "Fortran"
    return solver.kernel_language


def obstacle(solver: Any, state: Any) -> str | None:
    """Return why no torch solver could stand in for this one's, whatever the method."""
    fmod, name = solver.fmod, name_of(solver.rp)
    usual = [f"clawpack.pyclaw.{kind}.{kind}{solver.num_dim}" for kind in ("classic", "sharpclaw")]
    if fmod is not None and not any(fmod is sys.modules.get(module) for module in usual):
        return "solver.fmod is the script's own"
    if isinstance(solver.rp, RiemannSolver):
        return None
    if not compiled.is_compiled(solver.rp) or solver.kernel_language == "Python":
        return f"{name} is neither Clawpack's Fortran nor a RiemannSolver"
    if (twin := twin_of(solver.rp)) is None or f"_{solver.num_dim}D" not in name:
        return f"{name} has no torch form in {solver.num_dim}D"
    sizes = (state.num_eqn, solver.num_waves)
    if sizes != (twin.num_eqn, twin.num_waves) or state.num_aux < twin.num_aux:
        return (
            f"{name} takes num_eqn {twin.num_eqn}, num_waves {twin.num_waves} and num_aux "
            f"{twin.num_aux}, not {state.num_eqn}, {solver.num_waves} and {state.num_aux}"
        )
    for method in ("step_hyperbolic", "dq_hyperbolic"):
        if method in overridden(solver) and solver.kernel_language != "Torch":
            return f"the script has its own {method}, which may call the Fortran"
    return None


def overridden(solver: Any) -> list[str]:
    """Return the methods of PyClaw's or ours that a script has replaced, in a class or not."""
    kinds = type(solver).__mro__
    own = [kind for kind in kinds if not kind.__module__.startswith(("petsctorch.", "clawpack."))]
    base = next(kind for kind in kinds if kind not in own)
    names = [name for owner in (solver, *own[:-1]) for name in vars(owner)]
    return [name for name in names if name[:2] != "__" and callable(getattr(base, name, None))]


def say_once(state: Any, finding: str, *, as_warning: bool = False) -> None:
    """Tell the user something once in a process, on the first of the ranks that share a state."""
    if finding not in _said and state.patch.partition.comm.rank == 0:
        _said.add(finding)
        if as_warning:
            warnings.warn(finding, RuntimeWarning, stacklevel=2)
        elif solo.current is not None and solo.current.ranks > 1:
            solo.current.say_once(f"petsctorch claw: {finding}")
        else:
            say_on_stderr(f"petsctorch claw: {finding}")
