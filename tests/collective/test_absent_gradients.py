"""Outside the models, a tensor that requires a gradient and cannot get one is named."""

import pytest
import torch
from clawpack import riemann
from petsc4py import PETSc

import petsctorch as pt
import petsctorch.claw as pyclaw
from petsctorch import kernels
from petsctorch.bridge.scalars import SCALAR

pytestmark = [pytest.mark.on_ranks(1), pytest.mark.filterwarnings("error")]


def written_to_a_vec(x):
    with pt.as_tensor(PETSc.Vec().createSeq(4), "w") as tensor:
        tensor.copy_(x)


def written_to_a_matrix(x):
    matrix = pt.StencilMatrix(pt.Grid(4), {0: x.detach()})
    matrix.coefficients[0,].copy_(x)
    matrix.assemble()


def updated_under_a_mat(x):
    operator = kernels.BlockDiagonal(x.detach().view(4, 1, 1))
    mat = pt.as_mat(operator)
    operator.update(x.view(4, 1, 1))
    mat.assemble()


def tensor_field(x=None):
    field = pt.TensorField(pt.Grid(4), device="cpu")
    field[:, 0] = 0 if x is None else x
    return field


def stepped(source):
    # The Fortran solver would demand all the problem data that any other test has given it.
    solver = pyclaw.ClawSolver1D(riemann.advection_1D_py.advection_1D)
    solver.kernel_language, solver.num_eqn, solver.num_waves = "Python", 1, 1
    solver.all_bcs, solver.implicit_source = pyclaw.BC.periodic, source
    domain = pyclaw.Domain([0.0], [1.0], [4])
    state = pyclaw.State(domain, 1)
    state.problem_data["u"], state.q[0] = 1.0, 1
    solver.evolve_to_time(pyclaw.Solution(state, domain), 0.01)


def mapped(function, stack):
    kernels.map_batches(function, stack, out=torch.empty(4, dtype=SCALAR), budget=1000)


RING = {0: 2.0, -1: -1.0, 1: -1.0}
WARNING = {
    "what was written in the block": written_to_a_vec,
    "the coefficient of offset 1": lambda x: pt.StencilMatrix(pt.Grid(4), {0: 2.0, 1: x}),
    "null_space": lambda x: pt.StencilMatrix(pt.Grid(4, periodic=True), RING, null_space=x),
    "what was written to its coefficients": written_to_a_matrix,
    "the values of the BlockDiagonal": lambda x: pt.as_mat(kernels.BlockDiagonal(x.view(4, 1, 1))),
    "the values of the Block": updated_under_a_mat,
    "the assigned tensor": lambda x: setattr(tensor_field(), "array", x[:, None]),
    "the TensorField": lambda x: tensor_field(x).to_vec(),
    "the Tensor": lambda x: tensor_field(x).to_host(),
    "blocks": lambda x: kernels.LowRankBlockDiagonal.from_dense(x.view(2, 2), diagonal=1.0),
    "stack 0": lambda x: mapped(torch.neg, x),
    "a tensor of shape .4,.": lambda x: mapped(lambda batch: batch * x[0], x.detach()),
    "parameter 'k'": lambda x: stepped(
        pyclaw.ImplicitSource(lambda q, k: -k[..., None] * q, parameters={"k": x.real})
    ),
    "a tensor of shape": lambda x: stepped(pyclaw.ImplicitSource(lambda q, k=x.real[0]: -k * q)),
    "diffusion": lambda x: pyclaw.ImplicitSource(diffusion=x.real),
}
ERROR = {
    "as_vec": pt.as_vec,
    "Field.array": lambda x: setattr(pt.Grid(4).field(), "array", x[:, None]),
    "Field(ghosted=)": lambda x: pt.Grid(4).field(ghosted=x[:, None]),
    "a list of couplings": lambda x: kernels.BlockTridiagonal(list(x), 4 * x.view(4, 1, 1), 0.0),
    "a preconditioner's setting": lambda x: pt.BlockJacobi(block_size=x[0]),
}


@pytest.mark.parametrize("name", WARNING)
def test_what_works_without_a_gradient_warns_unless_autograd_is_off(name):
    with pytest.warns(UserWarning, match=f"gives no gradient by {name}"):
        WARNING[name](torch.ones(4, dtype=SCALAR, requires_grad=True))
    with torch.no_grad():
        WARNING[name](torch.ones(4, dtype=SCALAR, requires_grad=True))


@pytest.mark.parametrize("name", ERROR)
def test_the_rest_refuses(name):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=r"detach|Tensor|grad_fn"):
        ERROR[name](torch.ones(4, dtype=SCALAR, requires_grad=True))


def test_a_linear_solve_gives_a_first_derivative_under_create_graph_and_no_second():
    decay = torch.ones(4, dtype=SCALAR, requires_grad=True)
    u = pt.solve_stencil(pt.Grid(4), {0: 2 + decay, -1: -1.0, 1: -1.0}, torch.ones(4, dtype=SCALAR))
    (first,) = torch.autograd.grad(u.sum().real, decay, create_graph=True)
    assert torch.allclose(first, -u * u)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad((first + decay).sum().real, decay)
