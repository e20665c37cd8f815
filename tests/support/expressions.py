"""Random torch functions, and their derivatives from a graph and from autograd."""

import random

import torch
from torch.nn import functional

from petsctorch.codegen.derivatives import Derivatives
from petsctorch.codegen.program import Program
from petsctorch.codegen.tracing.trace import flat, trace

# Between them these use every operation of a graph. All are finite, and tame, for any argument.
UNARY = [
    *(torch.neg, torch.abs, torch.sin, torch.cos, torch.atan, torch.tanh, torch.asinh, torch.erf),
    *(torch.erfc, torch.relu, torch.sigmoid, functional.gelu, functional.silu, functional.softplus),
    *(functional.elu, functional.mish),
    lambda a: (-a * a).exp() + a.atan().sinh() * a.sin().cosh(),
    lambda a: (1 + a * a).log() + (a * a).log1p() - (2 + a * a).sqrt(),
    lambda a: a.sin().tan() + (a.cos() / 2).asin() + (a.sin() / 3).acos(),
    lambda a: (2 + a * a).acosh() + (a.sin() / 2).atanh(),
    lambda a: a.clamp(-0.3, 0.6) ** 3 + (a * 1.37 + 0.11).floor() / 4,
]
BINARY = [
    *(torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum),
    lambda a, b: a / (1 + b * b),
    lambda a, b: (1.5 + a.sin()) ** b.cos(),
    lambda a, b: a.atan2(0.2 + b * b) + (a + 0.123).fmod(1.1 + b * b),
    lambda a, b: torch.where((a > b + 0.017) | (a <= -1.3), a * b, b - 1) + (a == 0.25),
]


def random_function(seed, species, operations=None):
    """Return a function from (cells, species) to the same, of `operations` if given."""
    source = random.Random(seed)
    chosen = operations or source.choices(UNARY + 2 * BINARY, k=source.randint(1, 25))
    plan = [
        (
            each,
            source.uniform(0.5, 1.5),
            source.choices(range(species + at), k=1 + (each in BINARY)),
        )
        for at, each in enumerate(chosen)
    ]

    def function(y):
        values = list(y.unbind(-1))
        for operation, weight, operands in plan:
            values.append(weight * operation(*(values[operand] for operand in operands)))
        return torch.stack([sum(values[first::species]) for first in range(species)], -1)

    return function


def derivative_programs(traced, finite=False):
    """Return the program from y and weights to the value, the Jacobian and weights @ Jacobian."""
    graph, y, value = traced.graph, flat([traced.inputs["y"]]), flat(traced.results)
    derivatives, weights = Derivatives(graph, finite=finite), [graph.input() for _ in value]
    rows = derivatives.jacobian(value, y)
    outputs = {
        "value": value,
        "jacobian": [row.get(column, 0) for row in rows for column in range(len(y))],
        "transposed": derivatives.transposed(value, weights, y),
    }
    return Program(graph, {"y": y, "weights": weights}, outputs)


def program_of(function, y, finite=False):
    return derivative_programs(trace(lambda given: [function(given["y"])], {"y": y}), finite)


def eager_derivatives(function, y, weights):
    y = y.clone().requires_grad_()
    value = function(y) + 0 * y
    rows = [torch.autograd.grad(rate.sum(), y, retain_graph=True)[0] for rate in value.unbind(1)]
    jacobian = torch.stack(rows, 1)
    transposed = (weights[:, None] @ jacobian)[:, 0]
    return {"value": value.detach(), "jacobian": jacobian.flatten(1), "transposed": transposed}


def assert_agree(found, expected, tolerance=1e-12):
    for name, theirs in expected.items():
        scale = float(theirs.abs().max().clamp(min=1))
        torch.testing.assert_close(found[name].cpu(), theirs, rtol=0, atol=tolerance * scale)
