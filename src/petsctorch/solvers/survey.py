"""Measure how stiff a stencil matrix is along each axis, from a sample of its points.

Let S be the sum of a point's blocks, which is what a constant sees, and C the part of them that
couples along one axis. An implicit step of diffusion has S = 1 and C = 2 D Δt / h². So the largest
eigenvalue of S⁻¹ C is that axis's stiffness: 0 for a block diagonal, and about the condition
number that block Jacobi leaves. It depends on the units of no row or unknown. The longest wave that
fits the grid adds to S, so an elliptic problem's stiffness is finite, and grows with the grid.
"""

import contextlib
import math
from typing import NamedTuple

import numpy as np
import torch
from mpi4py import MPI
from petsc4py import PETSc

from petsctorch.bridge.tensor import export
from petsctorch.grid.layout import spread
from petsctorch.solvers.mat.stencil.product import Stencil

_MOST_POINTS, _FEWEST_POINTS, _ENTRIES = 64, 8, 2000
# A stiff region that holds a smaller share of the points costs a Krylov method little.
_SHARE = 0.2
_PERIOD = 65521


class Survey(NamedTuple):
    """The same on all ranks. `stiffness` is along x, y and z."""

    stiffness: tuple[float, ...]
    # For axes a and b, the share of a's coupling that is downwards times that of b's upwards:
    # 1 / 4 for diffusion, and 0 for a flow that a sweep follows.
    crossing: np.ndarray
    # Whether each unknown is coupled only to itself at neighbours, with the centre's opposite sign.
    is_monotone: bool
    # Whether constants grow far faster than the longest waves decay, as in Helmholtz's equation.
    is_indefinite: bool
    # The largest standard deviation of the logarithm of a coupling, from point to point.
    spread: float
    offsets: int
    reach: int
    # Whether it is a star of reach 1, which couples no unknown to another at a neighbour.
    is_plain_star: bool
    bytes_per_point: float


def surveyed(stencil: Stencil, comm: MPI.Intracomm) -> Survey:
    """Collective."""
    layout = stencil.layout
    count = min(max(_ENTRIES // stencil.dof**2, _FEWEST_POINTS), _MOST_POINTS)
    points = spread(count, layout.points)
    by_offset = stencil.blocks_at(points)
    offsets, blocks = np.array(list(by_offset)), torch.stack(list(by_offset.values())).cpu().numpy()
    sizes = np.array(layout.sizes)
    neighbours = offsets[:, None] + np.stack(layout.coordinates(points), axis=-1)
    blocks[(((neighbours < 0) | (neighbours >= sizes)) & ~np.array(layout.periodic)).any(-1)] = 0
    # What a wave of four points to a period feels, less what a constant does.
    phases = (np.exp(0.5j * np.pi * offsets) - 1) * (sizes > 1)
    is_centre = ~offsets.any(axis=1)
    diagonals = np.einsum("opii->opi", blocks).real
    stiffness, is_indefinite = np.zeros(len(sizes)), False
    with np.errstate(all="ignore"), contextlib.suppress(np.linalg.LinAlgError):
        couplings = np.einsum("oa,opij->apij", phases, blocks)
        longest = _longest_wave(couplings, sizes)
        ratios = np.linalg.eigvals(np.linalg.solve(blocks.sum(axis=0) + longest, couplings))
        stiffness = np.quantile(abs(ratios).max(axis=-1), 1 - _SHARE, axis=-1)
        # A negative S amounts to a wavelength, and several of those fit into the grid.
        lowest = np.median(ratios.real.min(axis=-1).sum(axis=0))
        is_indefinite = -((sizes.max() / (4 * math.pi)) ** 2) < lowest < -0.25
    signs = np.sign(diagonals)
    is_coupled = np.count_nonzero(blocks[~is_centre]) > np.count_nonzero(diagonals[~is_centre])
    is_alike = (signs[~is_centre] * signs[is_centre] > 0).any()
    logarithms = np.ma.log(abs(diagonals[~is_centre]))
    deviation = np.ma.filled(logarithms.std(axis=1), 0).max(initial=0)
    size = stencil.nbytes / layout.points
    found = np.nan_to_num([*stiffness, is_alike, is_indefinite, is_coupled, deviation, size])
    crossing = _crossing(offsets, abs(diagonals))
    for each in (found, crossing):
        comm.Allreduce(MPI.IN_PLACE, each, MPI.MAX)
    *along, is_alike, is_indefinite, is_coupled, deviation, size = found.tolist()
    return Survey(
        # Near a resonance the sample may show more than any grid of this size can have.
        stiffness=tuple(min(each, float(sizes.max()) ** 2) for each in along),
        crossing=crossing,
        is_monotone=not (is_alike or is_coupled),
        is_indefinite=bool(is_indefinite),
        spread=deviation,
        offsets=len(offsets),
        reach=int(abs(offsets).max()),
        is_plain_star=not is_coupled and abs(offsets).sum(axis=1).max() <= 1,
        bytes_per_point=size,
    )


def _longest_wave(couplings: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return what it adds at each point. It may be constant along all but the weakest axis."""
    waves = np.einsum("a,apij->apij", len(sizes) * (math.pi / sizes) ** 2 / 2, couplings)
    strengths = abs(np.einsum("apii->api", waves)).sum(axis=-1)
    weakest = np.where(strengths > 0, strengths, np.inf).argmin(axis=0)
    return waves[weakest, np.arange(len(weakest))]


def _crossing(offsets: np.ndarray, magnitudes: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        lower, upper = (
            np.einsum("oa,opi->api", way, magnitudes) for way in (offsets < 0, offsets > 0)
        )
        down, up = (np.nan_to_num(part / (lower + upper)) for part in (lower, upper))
    return np.einsum("api,bpi->ab", down, up) / down[0].size


def is_hermitian(matrix: PETSc.Mat, row_factors: PETSc.Vec) -> bool:
    """Say whether each row equals its column, to rounding, given 1 / its size. Collective."""
    probe, image = matrix.createVecs()
    other = image.duplicate()
    values = export(probe, "w")
    pattern = torch.from_numpy(
        np.random.default_rng(matrix.comm.rank).random(min(_PERIOD, len(values)))
    ).to(values)
    for part in values.split(_PERIOD):  # Many times faster than PETSc's random numbers.
        part.copy_(pattern[: len(part)])
    matrix.mult(probe, image)
    matrix.multTranspose(probe, other)
    other.conjugate()
    image.axpy(-1.0, other)
    image.pointwiseMult(image, row_factors)
    difference = image.norm(PETSc.NormType.INFINITY)
    for vector in (probe, image, other):
        vector.destroy()
    return bool(difference <= np.finfo(PETSc.RealType).eps ** 0.75)
