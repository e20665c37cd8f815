"""Graphs and their derivatives against eager torch, interpreted so that nothing needs compiling."""

import math
import random

import numpy as np
import pytest
import torch
from support.expressions import assert_agree, derivative_programs, eager_derivatives
from torch import nn
from torch.nn import functional

from petsctorch.codegen.derivatives import Derivatives
from petsctorch.codegen.program import Program
from petsctorch.codegen.tracing.calls import Untraceable
from petsctorch.codegen.tracing.trace import MixesCells, flat, trace

MATRIX = torch.arange(9.0, dtype=torch.float64).view(3, 3) / 7 - 0.4
NETWORK = torch.nn.Sequential(
    torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 3)
).double()


def filled_in_place(y):
    out = torch.zeros_like(y)
    out[..., 0] = -y[..., 0] * y[..., 1]
    out[..., 1] += y[..., 2] ** 2
    out[..., 1] -= 3
    out[..., 2] = 0.25
    return out


def masked(y):
    y[y < 0.8] = 0.1
    out = y * y
    out[y[..., 0] > 1] = 0.5
    return out


def force(y):
    with torch.enable_grad():
        y = y if y.requires_grad else y.requires_grad_()
        energy = (y[..., 0] * y[..., 1].tanh() + y[..., 2] ** 3).sum()
        return -torch.autograd.grad(energy, y, create_graph=True)[0]


ACTIVATIONS = [
    "CELU",
    "ELU",
    "GELU",
    "Hardshrink",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "LeakyReLU",
    "LogSigmoid",
    "Mish",
    "PReLU",
    "ReLU",
    "ReLU6",
    "SELU",
    "SiLU",
    "Sigmoid",
    "Softplus",
    "Softshrink",
    "Softsign",
    "Tanhshrink",
]
LAYERS = [
    *(getattr(nn, name)() for name in ACTIVATIONS),
    nn.GELU("tanh"),
    nn.Softplus(2, 3),
    nn.CELU(0.5),
    nn.SiLU(inplace=True),
    nn.Threshold(0.4, -2),
    nn.Softmax(-1),
    nn.LogSoftmax(-1),
    nn.LayerNorm(3),
    nn.RMSNorm(3, 1e-6),
    nn.BatchNorm1d(3).eval(),
    nn.Dropout().eval(),
]

FUNCTIONS = {
    "powers": lambda y: y**2 - y**-3 + y**0.5 + y**2.5 + 2**y + y ** y.roll(1, -1),
    "quotients": lambda y: 1 / y + y / (1 + y.sum(-1, keepdim=True)) + y.rsqrt() - (2 - y),
    "transcendental": lambda y: (-1 / y).exp() * y.log() + y.tanh() + y.sigmoid() + y.erf(),
    "angles": lambda y: y.cos() * y.tan() + y.atan() + torch.atan2(y, y.flip(-1)) + y.log1p(),
    "kinks": lambda y: (y - 1).abs() + y.clamp(0.7, 1.2) + (y - 1).relu() + y.maximum(y.flip(-1)),
    "choices": lambda y: torch.where((y > 1) & ~(y > 1.3), y * y, -y) + (y < 0.8).double() * y,
    "matrices": lambda y: y @ MATRIX.T + (y @ MATRIX[0])[..., None],
    "einsum": lambda y: torch.einsum("...i,...j,ij->...i", y, y, MATRIX),
    "indices": lambda y: y[..., [0, 0, 2]] * y.index_select(-1, torch.tensor([1, 1, 0])),
    "pieces": lambda y: torch.cat([y[..., 1:] * y[..., :1], y.mean(-1, True)], -1),
    "transposed": lambda y: torch.stack([a * b for a, b in zip(y.T, y.T.flip(0), strict=True)]).T,
    "mass action": lambda y: (y[..., None, :] ** MATRIX.round().abs()).prod(-1) @ MATRIX,
    "in place": filled_in_place,
    "clamps its argument": lambda y: y.clamp_(min=1.0) * 2,
    "masked": masked,
    "drag": lambda y: -y * y.norm(dim=-1, keepdim=True),
    "constant": lambda y: torch.ones_like(y),
    "module": NETWORK,
    "more angles": lambda y: (
        (y / 2).asin() + (y / 3).acos() * y.asinh() + (y + 1).acosh() * y.sin()
    ),
    "hyperbolic": lambda y: y.sinh() * y.cosh() + (y / 2).atanh() + y.expm1() * y.erfc(),
    "logarithms": lambda y: y.log2() * y.log10() + y.exp2() + y.xlogy(y + 1) + (y / 2).logit(),
    "steps": lambda y: (
        y
        * (
            (5 * y).round()
            + (-3 * y).trunc()
            + y.ceil()
            + (4 * y).long()
            + y.div(0.3, rounding_mode="floor")
        )
    ),
    "remainders": lambda y: (-3 * y) % y.flip(-1) + (5 * y).fmod(y.roll(1, -1)) + (-y).frac(),
    "extremes": lambda y: y * y.amax(-1, True) + y.min(-1, True).values + y.fmax(y.flip(-1)),
    "bounds": lambda y: y.clamp(y.flip(-1), y.roll(1, -1) + 0.2) + y.minimum(y.roll(1, -1)),
    "spread": lambda y: y * y.std(-1, keepdim=True) + y.logsumexp(-1, True) + y.norm(1, -1, True),
    "running": lambda y: y.cumsum(-1) * y.cumprod(-1) + functional.pad(y.diff(), (1, 0), value=2),
    "overflow": lambda y: y * ((3 * y).to(torch.uint8) - 2) + (9 * y).to(torch.int8) * 20,
    "mixtures": lambda y: y.lerp(y * y, 0.3).addcmul(y, y, value=2) + y.logaddexp(y.flip(-1)),
    "vectors": lambda y: y.cross(y.flip(-1), dim=-1) + y.hypot(y + 1) + functional.normalize(y),
    "tests": lambda y: y * (y > 1).any(-1, True) + (y > 0.7).all(-1, True) + y * y.isfinite(),
    "gated": lambda y: functional.glu(torch.cat([y, y * y], -1)),
    "scattered": lambda y: y.index_add(-1, torch.tensor([2, 2, 0]), y * y),
    "sparse": lambda y: (MATRIX.relu().to_sparse() @ y.T).T + y @ MATRIX.relu().to_sparse(),
    "sparse.mm": lambda y: torch.sparse.mm(MATRIX.relu().to_sparse(), y.T).T,
    "a gradient": force,
    **{repr(layer): lambda y, f=layer: f.double()(9 * (y - 1)) for layer in LAYERS},
}


def traced(function, species=2):
    examples = {"y": torch.zeros(1, species, dtype=torch.float64)}
    return trace(lambda given: [function(given["y"])], examples)


def interpreted(function, y):
    # Zero is where a rule that looks at values would take another branch.
    program = derivative_programs(traced(function, y.shape[1]))
    weights = torch.linspace(1, 2, y.numel(), dtype=y.dtype).view_as(y)
    return program.interpreted({"y": y, "weights": weights}), eager_derivatives(
        function, y, weights
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_graph_equals_eager_torch_away_from_where_it_was_traced(name):
    y = torch.rand(12, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 0.5
    function = FUNCTIONS[name]
    found, expected = interpreted(lambda y: function(y.clone()), y)
    # torch's own slope of hardsigmoid is a float32 sixth.
    assert_agree(found, expected, 1e-7 if name == "Hardsigmoid()" else 1e-12)


@pytest.mark.parametrize(
    "function",
    [
        *(torch.abs, torch.relu, torch.sigmoid, functional.softplus, functional.logsigmoid),
        *(functional.elu, functional.leaky_relu, functional.relu6, functional.silu),
        lambda y: y.clamp(min=0) + 2 * y.clamp(max=0) + y.maximum(y.flip(-1)) + y.amin(-1, True),
        lambda y: y.softmax(-1) + y.logsumexp(-1, True) + y.logaddexp(y.flip(-1)),
    ],
)
def test_slopes_on_a_kink_and_far_out_are_torchs(function):
    assert_agree(*interpreted(function, torch.tensor([[0.0, 0], [-900, 900]]).double()))


def test_logarithms_of_zero_may_be_added():
    def function(y):
        return y.log().logaddexp(y.log()).exp() + y.log().logsumexp(-1, True).exp()

    found = traced(function)
    program = Program(found.graph, {"y": flat(found.inputs.values())}, {"f": flat(found.results)})
    y = torch.tensor([[0.0, 0], [0, 2]]).double()
    torch.testing.assert_close(program.interpreted({"y": y})["f"], 2 * y + y.sum(-1, True))


def test_inputs_and_results_have_any_shapes_and_derivatives_are_by_any_input():
    def function(given):
        stress = given["stiffness"] @ given["strain"] * given["scale"][:, None, None]
        return stress, (stress * (given["kind"] == 1)[:, None, None]).sum((1, 2))

    shapes = {"stiffness": (5, 40, 3), "strain": (5, 3, 2), "scale": (5,)}
    given = {name: torch.rand(shape, dtype=torch.float64) for name, shape in shapes.items()}
    given["kind"] = torch.arange(5) % 2
    found = trace(function, given)
    assert [result.shape for result in found.results] == [(40, 2), ()]
    derivatives, strain = Derivatives(found.graph, finite=False), flat([found.inputs["strain"]])
    rows = derivatives.jacobian(flat(found.results[:1]), strain)
    assert [list(row) for row in rows] == [[0, 2, 4], [1, 3, 5]] * 40
    by_strain = derivatives.transposed(flat(found.results[1:]), [1], strain)
    inputs = {name: flat([nodes]) for name, nodes in found.inputs.items()}
    columns = {name: tensor.reshape(5, -1).double() for name, tensor in given.items()}
    ours = Program(found.graph, inputs, {"out": by_strain}).interpreted(columns)["out"]
    given["strain"].requires_grad_()
    (theirs,) = torch.autograd.grad(function(given)[1].sum(), given["strain"])
    torch.testing.assert_close(ours, theirs.flatten(1), rtol=1e-13, atol=0)


def test_other_coefficients_give_the_same_program():
    first, second = (derivative_programs(traced(lambda y, k=k: -k * y * y)) for k in (3.5, 7.25))
    assert first == second
    assert not torch.equal(first.constants, second.constants)


def by_weights(function, y):
    found = traced(function)
    graph, f = found.graph, flat(found.results)
    slopes = Derivatives(graph, finite=False).transposed(f, [1] * len(f), found.weights.nodes)
    program = Program(graph, {"y": flat(found.inputs.values())}, {"out": slopes})
    return found.weights, program, program.interpreted({"y": y})["out"].sum(0)


@pytest.mark.parametrize("activation", [nn.Tanh, nn.Softplus, nn.SiLU, nn.GELU])
def test_weights_have_gradients_and_their_values_never_change_the_program(activation):
    network = nn.Sequential(nn.Linear(2, 3), activation(), nn.Linear(3, 2)).double()
    logarithm = torch.zeros((), dtype=torch.float64, requires_grad=True)
    k = logarithm.exp()
    same_memory = k.detach()

    def function(y):
        return network(y) * k + same_memory * y

    y = torch.rand(4, 2, dtype=torch.float64)
    weights, program, gradient = by_weights(function, y)
    assert list(map(id, weights.tensors)) == list(map(id, [*network.parameters(), k]))
    theirs = torch.autograd.grad(function(y).sum(), weights.tensors)
    torch.testing.assert_close(weights.split(gradient), list(theirs), rtol=1e-12, atol=1e-14)
    nn.init.zeros_(network[2].weight), nn.init.ones_(network[0].bias)
    assert by_weights(function, y)[1] == program


@pytest.mark.parametrize(
    "use", [torch.linalg.det, lambda w: w[0, 0].item(), lambda w: w.tolist()[0][0]]
)
def test_weights_that_cannot_be_followed_are_constants_and_say_so(use):
    weight = torch.eye(2, dtype=torch.float64, requires_grad=True)
    found = traced(lambda y: y * use(weight)).weights
    assert found.tensors[0] is weight and found.obstacle and not found.nodes


def through_a_buffer(y):
    buffer = np.empty(y.shape)
    torch.from_numpy(buffer).copy_(y)
    return torch.from_numpy(buffer * buffer)


def swallows_errors(y):
    try:
        return y.lgamma()
    except Exception:
        return y


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda y: y if y.sum() > 0 else -y, "reads a value into Python"),
        (lambda y: y * torch.Tensor([y[0, 0], 1]), "reads a value into Python"),
        (swallows_errors, "lgamma"),
        (through_a_buffer, "different values"),
        (lambda y: y * torch.rand(2), "different values"),
        (lambda y: y + random.random(), "different values"),
        (lambda y: y * MATRIX[0][(y > 0).long()], "indexes by a computed value"),
        (lambda y: y * y.max(-1, True).indices, "later result of aten.max"),
        (lambda y: y.view(torch.int64).double(), "aten.view"),
    ],
)
def test_what_cannot_be_compiled_is_named(function, reason):
    with pytest.raises(Untraceable, match=reason):
        traced(function)


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y - y.mean(),
        lambda y: torch.stack([-2 * y[0], 2 * y[0] - y[1]]),
        lambda y: -y * y[0],
        lambda y: y.cumsum(0),
        lambda y: y * torch.tensor([[1.0], [2.0]]),
        lambda y: y.sum(),
    ],
)
def test_a_function_that_mixes_cells_is_refused(function):
    with pytest.raises(MixesCells):
        traced(function)


@pytest.mark.parametrize(
    "function",
    [
        lambda y: torch.as_tensor(np.interp(y.detach().numpy(), [0, 1], [0, 5])),
        lambda y: y * np.ones(2),
        lambda y: y * y.tolist()[0][0],
    ],
)
def test_values_cannot_leave_torch_and_return_as_constants(function):
    with pytest.raises(TypeError, match="NumPy or into a list"):
        traced(function)


@pytest.mark.parametrize(("finite", "at_root"), [(True, -3), (False, math.inf)])
def test_a_slope_that_is_not_finite_spoils_no_other(finite, at_root):
    def function(y):
        a, b, c, d = y.unbind(-1)
        left_out = torch.where(a > 0, -a.sqrt() - 1 / a**0.3, 0.0)
        return torch.stack([left_out, (b - 3).relu().sqrt(), c.sqrt(), (-1 / d).exp()], -1) - 3 * y

    y = torch.tensor([[-1.0, 2, 0, 0], [0, 3, 0, 0]], dtype=torch.float64)
    program = derivative_programs(traced(function, 4), finite=finite)
    found = program.interpreted({"y": y, "weights": torch.ones_like(y)})
    slopes = torch.tensor([-3, -3, at_root, -3.0], dtype=torch.float64).expand(2, 4)
    assert torch.equal(found["jacobian"].view(2, 4, 4), slopes.diag_embed())
    assert torch.equal(found["transposed"], slopes)
