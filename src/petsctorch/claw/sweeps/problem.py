"""What both methods start from: q, aux, the step's sizes and the Riemann solver, as terms."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from petsctorch.claw.riemann.calling import Data
from petsctorch.claw.riemann.contract import Role
from petsctorch.claw.riemann.tracing import DATA, TracedCall, TracedSolver
from petsctorch.claw.sweeps.limiters import larger
from petsctorch.claw.sweeps.stencil import AUX, Margins, Peak, Q, Stencil, Terms, along, nodes_of
from petsctorch.codegen.terms import Term
from petsctorch.codegen.tracing.trace import Trace, flat


class Solution(NamedTuple):
    """Of a Riemann problem: (num_waves, num_eqn) waves, their speeds, and the fluctuations."""

    waves: Terms
    speeds: Terms
    leftward: Terms
    rightward: Terms


class Problem:
    """The stencil's numbers are dt, the cells' widths, then the values of `variables` in order."""

    def __init__(
        self, solver: TracedSolver, data: Data, num_dim: int, *, fwave: bool, index_capa: int
    ) -> None:
        self.stencil = stencil = Stencil()
        self.num_dim, self.fwave = num_dim, fwave
        self.q, self.aux = stencil.entries(Q, solver.num_eqn), stencil.entries(AUX, solver.num_aux)
        if index_capa >= solver.num_aux:
            raise ValueError(f"index_capa is {index_capa}, but aux has {solver.num_aux} fields")
        self.dt = stencil.number()
        self.delta = [stencil.number() for _ in range(num_dim)]
        self.capacity: Term = self.aux[index_capa] if index_capa >= 0 else self.dt.like(1)
        self.variables: dict[str, list[Term]] = {}
        self._solver, self._data = solver, data

    def solve(self, axis: int, left: Terms, right: Terms, aux_left: Terms) -> Solution:
        """Solve between two states, of which the right one has this cell's aux."""
        arrays = {"left": left, "right": right, "aux_left": aux_left, "aux_right": self.aux}
        waves, speeds, *fluctuations = self.call("normal", arrays, axis=axis)
        for sign in () if fluctuations else (-1, 1):
            shares = [self._share(speed, sign) for speed in speeds]
            fluctuations.append(combined(waves, shares))
        return Solution(waves, speeds, *fluctuations)

    def _share(self, speed: Term, sign: int) -> Term:
        if self.fwave:
            # Half at a speed of 0, and NaN at NaN.
            return (sign * speed > 0).where(1, (sign * speed < 0).where(0, speed + 0.5))
        return (sign * speed < 0).where(0, speed)

    def below(self, value: Term, axis: int) -> Term:
        return self.stencil.shifted(np.array([value]), axis, -1)[0]

    def courant_number(self, speeds: Terms, ratio: Term, axis: int, lines: int) -> Peak:
        """That of the interfaces along an axis, in `lines` of ghosts on each side too.

        `ratio` is dt over the cell's width and capacity.
        """
        zero = ratio.like(0)
        up, down = (functools.reduce(lambda m, s: larger(s, m), x, zero) for x in (speeds, -speeds))
        number = larger(up * ratio, larger(down * self.below(ratio, axis), 0))
        across = [lines * (each != axis and each < self.num_dim) for each in range(3)]
        upper = tuple(max(pair) for pair in zip(across, along(axis, 1), strict=True))
        return Peak(number.node, Margins(tuple(-each for each in across), upper))

    def call(self, role: Role, arrays: Mapping[str, Terms], **integers: int) -> list[Terms]:
        """Return the results of one of the solver's functions."""
        call = self._solver.traced(role, integers, self._data)
        if call.trace is None:
            return self._eagerly(call, {name: arrays[name] for name in call.arrays})
        for key, shape in call.variables.items():
            if key not in self.variables:
                self.variables[key] = [self.stencil.number() for _ in range(math.prod(shape))]
        data = {DATA + key: np.array(terms) for key, terms in self.variables.items()}
        return self._inlined(call.trace, {**arrays, **data})

    def _inlined(self, trace: Trace, arrays: Mapping[str, Terms]) -> list[Terms]:
        graph = self.stencil.graph
        new: dict[int, int] = {}
        for name, nodes in trace.inputs.items():
            new.update(zip(flat([nodes]), nodes_of(arrays[name]), strict=True))
        for node in trace.graph.needed_by(flat(trace.results)):
            operation, operands = trace.graph.nodes[node]
            if operation == "constant":
                new[node] = graph.constant(trace.graph.value(node))
            elif operands:
                new[node] = graph.apply(operation, *(new[each] for each in operands))
        return [self.stencil.terms(map(new.__getitem__, r.flat), r.shape) for r in trace.results]

    def _eagerly(self, call: TracedCall, arrays: Mapping[str, Terms]) -> list[Terms]:
        lengths = {name: len(terms) for name, terms in arrays.items()}

        def function(arguments: torch.Tensor, data: Data) -> torch.Tensor:
            parts = dict(zip(lengths, arguments.split(list(lengths.values())), strict=True))
            return torch.cat([result.flatten(0, -2) for result in call.eagerly(parts, data)])

        ends = np.cumsum([math.prod(shape) for shape in call.shapes])
        results = self.stencil.called(function, np.concatenate(list(arrays.values())), ends[-1])
        return list(map(np.reshape, np.split(results, ends[:-1]), call.shapes))


def combined(waves: Terms, weights: Sequence[Term]) -> Terms:
    """Return the weighted sum of the waves."""
    return (waves * np.array(weights)[:, None]).sum(0)
