"""The part of a graph that some outputs need, as the straight-line code that emitters take."""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from petsctorch.codegen.graph import ONE, ZERO, Graph

# The name of the array from which a program reads its `constants`.
CONSTANTS = "constants"
# The name of an output of one entry that says whether something is amiss in a cell.
FLAG = "flag"


class Step(NamedTuple):
    """An operation on the results of earlier steps, or a move of entry `place` of an array.

    The moves are "read" and "write". "zero" and "one" are those numbers.
    """

    operation: str
    operands: tuple[int, ...] = ()
    array: str = ""
    place: int = 0


class Program:
    """Computes flat, named arrays of one cell from others.

    Constants are read from an array too, so programs that differ only in their values are equal,
    and share a kernel. Each result is written as soon as it is known, which keeps few alive.

    Attributes:
        inputs, outputs: The length of each array. Only the inputs that are read are listed.
        may_fuse: Whether a product and a sum may round as one.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Mapping[str, Sequence[int]],
        outputs: Mapping[str, Sequence[int]],
        *,
        may_fuse: bool = True,
    ) -> None:
        self.may_fuse = may_fuse
        self.steps: list[Step] = []
        constants: list[float] = []
        leaves = {ZERO: Step("zero"), ONE: Step("one")}
        for name, nodes in inputs.items():
            leaves |= {node: Step("read", (), name, place) for place, node in enumerate(nodes)}
        done: dict[int, int] = {}

        def compute(result: int) -> int:
            waiting = [result]
            while waiting:
                number = waiting[-1]
                operation, operands = graph.nodes[number]
                if missing := [] if number in leaves else [n for n in operands if n not in done]:
                    waiting += reversed(missing)
                    continue
                if waiting.pop() in done:
                    continue
                done[number] = len(self.steps)
                if number in leaves:
                    self.steps.append(leaves[number])
                elif operation == "constant":
                    self.steps.append(Step("read", (), CONSTANTS, len(constants)))
                    constants.append(graph.value(number))
                else:
                    assert operands, "an output needs an input that is not listed"
                    self.steps.append(Step(operation, tuple(done[each] for each in operands)))
            return done[result]

        for name, nodes in outputs.items():
            for place, node in enumerate(nodes):
                self.steps.append(Step("write", (compute(node),), name, place))
        self.constants = torch.tensor(constants, dtype=torch.float64, device="cpu")
        read = {step.array for step in self.steps if step.operation == "read"}
        self.inputs = {name: len(nodes) for name, nodes in inputs.items() if name in read}
        self.outputs = {name: len(nodes) for name, nodes in outputs.items()}

    @functools.cached_property
    def _digest(self) -> str:
        parts = list(map(tuple, self.steps)), self.inputs, self.outputs, self.may_fuse
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def __repr__(self) -> str:
        return f"Program({self._digest})"

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._digest == other._digest

    @functools.cached_property
    def places_read(self) -> dict[str, list[int]]:
        """The entries of each input that are read, in ascending order."""
        read = {(step.array, step.place) for step in self.steps if step.operation == "read"}
        return {
            name: [place for place in range(length) if (name, place) in read]
            for name, length in self.inputs.items()
        }

    def interpreted(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Run step by step in torch, from (cells, length) float64 inputs on the host."""
        cells = len(next(iter(inputs.values())))
        outputs = {
            name: self.constants.new_empty((cells, length)) for name, length in self.outputs.items()
        }
        for name, place, value in self.results(lambda n, at: inputs[n][:, at], self.constants):
            outputs[name][:, place] = value
        return outputs

    def results(
        self, read: Callable[[str, int], torch.Tensor], constants: torch.Tensor
    ) -> list[tuple[str, int, torch.Tensor]]:
        """Return each output's array, place and value, in torch, given what reads an input's entry.

        The values broadcast, have the dtype and device of `constants`, and share no input's memory.
        """
        last_use = {operand: at for at, step in enumerate(self.steps) for operand in step.operands}
        values: dict[int, torch.Tensor] = {}
        results = []
        for at, (operation, operands, array, place) in enumerate(self.steps):
            given = [values[operand] for operand in operands]
            for operand in {operand for operand in operands if last_use[operand] == at}:
                del values[operand]
            if operation == "write":
                is_input = self.steps[operands[0]].operation == "read"
                results.append((array, place, given[0].clone() if is_input else given[0]))
                continue
            if operation == "read":
                value = constants[place, None] if array == CONSTANTS else read(array, place)
            elif operation in ("zero", "one"):
                value = constants.new_full((1,), operation == "one")
            elif operation == "where":
                value = given[1].where(given[0] != 0, given[2])
            else:
                value = getattr(torch, operation)(*given)
            values[at] = value.to(constants.dtype)
        return results
