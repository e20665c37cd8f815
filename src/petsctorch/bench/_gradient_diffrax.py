"""diffrax's side of `bench gradients`: jitted, in float64, with linear solvers made to measure."""

import functools
from typing import Any
from unittest import mock

import diffrax
import jax
import lineax
import numpy as np
import optimistix
from jax import numpy as jnp

from petsctorch.bench._gradient_problems import Problem, Solver, measured, problem

jax.config.update("jax_enable_x64", True)


class _Direct(lineax.AbstractLinearSolver):
    def conj(self, state: Any, options: Any) -> Any:
        return state, options

    def assume_full_rank(self) -> bool:
        return True


class _ByFourier(_Direct):
    """For a symmetric stencil that is the same everywhere on a periodic square."""

    def init(self, operator: Any, options: Any) -> Any:
        pulse = jnp.zeros(operator.in_structure().shape).at[:, 0, 0].set(1)
        return 1 / jnp.fft.rfft2(operator.mv(pulse)).real

    def compute(self, state: Any, vector: Any, options: Any) -> Any:
        return jnp.fft.irfft2(jnp.fft.rfft2(vector) * state), lineax.RESULTS.successful, {}

    def transpose(self, state: Any, options: Any) -> Any:
        return state, options


class _ByCramer(_Direct):
    """For three species on the first axis, in cells that are independent."""

    def init(self, operator: Any, options: Any) -> Any:
        zeros = jnp.zeros(operator.in_structure().shape)
        a, b, c = (operator.mv(zeros.at[i].set(1)) for i in range(3))
        rows = jnp.stack([jnp.cross(*pair, axis=0) for pair in ((b, c), (c, a), (a, b))])
        return rows / sum(rows[0] * a)

    def compute(self, state: Any, vector: Any, options: Any) -> Any:
        return sum(state[:, i] * vector[i] for i in range(3)), lineax.RESULTS.successful, {}

    def transpose(self, state: Any, options: Any) -> Any:
        return state.swapaxes(0, 1), options


class _Linear(diffrax.VeryChord):
    """For a linear stage, which its first iteration solves."""

    def terminate(self, fn: Any, y: Any, args: Any, options: Any, state: Any, tags: Any) -> Any:
        return state.step >= 1, optimistix.RESULTS.successful


def _terms(given: Problem, *, is_split: bool) -> Any:
    def reacted(t: Any, y: Any, k: Any) -> Any:
        return jnp.stack(given.reaction(y, k))

    def diffused(y: Any) -> Any:
        # Of eight ways to write it this ran fastest, nearly twice as fast as `roll`.
        g = jax.lax.optimization_barrier(jnp.pad(y, ((0, 0), (1, 1), (1, 1)), mode="wrap"))
        around = g[:, 2:, 1:-1] + g[:, :-2, 1:-1] + g[:, 1:-1, 2:] + g[:, 1:-1, :-2]
        return given.couplings * (around - 4 * y)

    if not given.diffusion:
        return diffrax.ODETerm(reacted)
    if is_split:
        implicit = diffrax.ODETerm(lambda t, y, k: diffused(y))
        return diffrax.MultiTerm(diffrax.ODETerm(reacted), implicit)
    symmetric = jax.custom_vjp(diffused)
    symmetric.defvjp(lambda y: (diffused(y), None), lambda _, weights: (diffused(weights),))
    return diffrax.ODETerm(lambda t, y, k: reacted(t, y, k) + symmetric(y))


def solver(given: Problem, form: str) -> Solver:
    """`form` names a method, how it steps, and its checkpoints; see `gradients.py`."""
    name, manner, checkpoints, *flags = form.split()
    linear = {"FFT": _ByFourier(), "Cramer": _ByCramer()}.get(manner)
    terms = _terms(given, is_split=name.startswith("KenCarp"))

    def last_state(y0: Any, k: Any, setting: Any) -> Any:
        atol = setting * (1 if given.diffusion else 1e-3)
        newton = _Linear if manner == "FFT" else diffrax.VeryChord
        chord = newton(setting, atol, linear_solver=linear)
        is_fixed = "fixed" in (manner, *flags)
        fixed, adaptive = diffrax.ConstantStepSize(), diffrax.PIDController(setting, atol)
        return diffrax.diffeqsolve(
            terms,
            getattr(diffrax, name)(**{"root_finder": chord} if linear else {}),
            t0=0,
            t1=given.duration,
            dt0=setting if is_fixed else None,
            y0=y0,
            args=k,
            stepsize_controller=fixed if is_fixed else adaptive,
            adjoint=diffrax.RecursiveCheckpointAdjoint(int(checkpoints)),
            max_steps=None,
        ).ys[0]

    def loss(k: Any, y0: Any, setting: Any) -> Any:
        # Independent cells share their steps too: under `vmap` they took four times as long.
        return jnp.mean(last_state(y0, k, setting) ** 2)

    # diffrax has no argument for the backward pass's linear solver, which would be a dense SVD.
    root_find = functools.partial(optimistix.root_find, adjoint=optimistix.ImplicitAdjoint(linear))
    with mock.patch.object(optimistix, "root_find", root_find):
        gradient = jax.jit(jax.grad(loss)).lower(given.k, given.initial, 1.0).compile()
    return lambda setting: np.asarray(gradient(given.k, given.initial, setting))


def race(name: str, n: int, form: str, **goal: Any) -> dict[str, Any]:
    return measured(solver(problem(name, n), form), **goal)
