"""Run a function on two cells, and keep the graph of what it does to one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from petsctorch.codegen.graph import Graph
from petsctorch.codegen.program import Program
from petsctorch.codegen.tracing.calls import NoExport, Untraceable
from petsctorch.codegen.tracing.weights import Weights, weights_of

Tensors = Mapping[str, torch.Tensor]
Function = Callable[[Tensors], Sequence[torch.Tensor]]

# Compiling takes about a minute at this size.
MOST_NODES = 200_000


class MixesCells(ValueError):
    """A cell's result depends on another cell, or on its own place in the batch."""


@dataclass(frozen=True)
class Trace:
    """A function's graph, with the nodes of its inputs and results in their shapes for one cell."""

    graph: Graph
    inputs: dict[str, np.ndarray]
    results: list[np.ndarray]
    weights: Weights


def trace(function: Function, examples: Tensors, uniform: Collection[str] = ()) -> Trace:
    """Trace `function(inputs)`, whose inputs and results have the cells as their first axis.

    It is run on copies of the first cell of `examples`, which it may change in place. Inputs that
    are `uniform` are the same in all cells, so any cell may read another's. What the function
    closes over becomes constants, or the graph's weights if it requires a gradient.

    Raises:
        Untraceable: If the function can only run eagerly.
        MixesCells: If it does not treat each cell alike and alone.
    """
    try:
        import petsctorch.codegen.tracing.recorder  # noqa: F401
    except ImportError as error:
        raise Untraceable(f"torch {torch.__version__} cannot be traced ({error})") from error

    with torch.inference_mode(False):
        given = pairs(examples)
    weights = weights_of(lambda: function({name: each.clone() for name, each in given.items()}))
    try:
        return _traced(function, examples, uniform, weights)
    except (Untraceable, TypeError) as reason:
        if not weights:
            raise
        # Anything may be done to constants, such as inverting a matrix or reading a number.
        found = _traced(function, examples, uniform, ())
        return replace(found, weights=Weights(weights, obstacle=str(reason)))


def _traced(
    function: Function,
    examples: Tensors,
    uniform: Collection[str],
    weights: tuple[torch.Tensor, ...],
) -> Trace:
    from petsctorch.codegen.tracing.recorder import Recorder

    graph = Graph()
    recorder = Recorder(graph, 2 * MOST_NODES)
    with torch.inference_mode(False), torch.no_grad():
        given, inputs = pairs(examples), {}
        for name, tensor in given.items():
            nodes = [graph.input() for _ in range(tensor.numel())]
            inputs[name] = np.array(nodes, np.int64).reshape(tensor.shape)
            recorder.assign(tensor, inputs[name])
        weight_nodes = tuple(node for weight in weights for node in recorder.add_weight(weight))
        with NoExport(recorder.is_variable) as exports, recorder:
            returned = function(given)
        if recorder.obstacle:
            raise recorder.obstacle
        if exports.has_read_number:
            raise Untraceable("it reads a value into Python")
        if any(result.shape[:1] != (2,) for result in returned):
            raise MixesCells
        results = [recorder.nodes(result).copy() for result in returned]

    first, second = (flat([result[cell] for result in results]) for cell in range(2))
    for node in recorder.unknown.keys() & graph.needed_by(first + second):
        raise Untraceable(f"it uses a later result of {recorder.unknown[node]}")
    _require_alike(graph, inputs, uniform, first, second)
    own = {name: nodes[0] for name, nodes in inputs.items()}
    found = Trace(graph, own, [result[0] for result in results], Weights(weights, weight_nodes))
    _compare(found, function, examples)
    _compare(found, function, {name: _moved(tensor[:1]) for name, tensor in examples.items()})
    return found


def flat(arrays: Collection[np.ndarray | list[int]]) -> list[int]:
    """Return the nodes of several arrays, one after another."""
    return [node for array in arrays for node in np.ravel(array).tolist()]


def pairs(examples: Tensors) -> dict[str, torch.Tensor]:
    """Return two copies of the first cell."""
    return {name: torch.cat([tensor[:1]] * 2).detach() for name, tensor in examples.items()}


def _moved(tensor: torch.Tensor) -> torch.Tensor:
    """Return other values, at which one that was taken for a constant shows."""
    return (0.97 * tensor).where(tensor != 0, 0.37) if tensor.is_floating_point() else tensor


def _require_alike(
    graph: Graph,
    inputs: Mapping[str, np.ndarray],
    uniform: Collection[str],
    first: list[int],
    second: list[int],
) -> None:
    """Require that the second cell's results are the first's, on its own inputs."""
    partner: dict[int, int] = {}
    for nodes in inputs.values():
        partner |= zip(flat([nodes[0]]), flat([nodes[1]]), strict=True)
    shared = {node: partner[node] for node in flat([inputs[name][0] for name in uniform])}
    reads_other = not set(partner.values()).isdisjoint(graph.needed_by(first))
    if reads_other or graph.substituted(first, partner) != graph.substituted(second, shared):
        raise MixesCells


def _compare(found: Trace, function: Function, examples: Tensors) -> None:
    """Catch what tracing cannot see, such as Python's random numbers."""
    with torch.no_grad():
        expected = torch.cat([result[0].flatten() for result in function(pairs(examples))])
    inputs = flat(found.inputs.values())
    program = Program(found.graph, {"inputs": inputs}, {"results": flat(found.results)})
    cell = torch.cat([tensor[0].flatten().double().cpu() for tensor in examples.values()])
    ours, expected = program.interpreted({"inputs": cell[None]})["results"][0], expected.cpu()
    # Terms may cancel, so their size, not the result's, sets the rounding error.
    sizes = (values.abs().nan_to_num(0, 0).tolist() for values in (program.constants, cell))
    terms = np.prod([max([1.0, *size]) for size in sizes])
    error = (ours - expected).abs().nan_to_num(0, 0)
    if (error > 1e-5 * expected.abs() + 1e-6 * expected.abs().max() + 1e-12 * terms).any():
        raise Untraceable("it and its trace gave different values for the same state")
