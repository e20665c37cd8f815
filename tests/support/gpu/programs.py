"""Check what the compiler makes of torch functions, against eager torch on the host."""

import contextlib
import math
from unittest import mock

import numpy as np
import torch

from support import boxes, expressions


def expression(t):
    """Every operation of a graph, with both kinds of derivative."""
    from petsctorch.codegen.cellwise import Cellwise

    function = expressions.random_function(0, 2, expressions.UNARY + expressions.BINARY)
    y, weights = t.random(2, t.count + 128, 2)
    given = {"y": t.put(y), "weights": t.put(weights)}
    program = expressions.program_of(function, given["y"])
    found = {name: t.put(torch.zeros(len(y), n)) for name, n in program.outputs.items()}
    Cellwise(program)(len(y), given | found)
    if t.compares:
        expressions.assert_agree(found, expressions.eager_derivatives(function, y, weights))


@contextlib.contextmanager
def _one_launch(t):
    from petsctorch.codegen.triton.launch import Kernel

    counted = mock.patch.object(Kernel, "__call__", autospec=True, side_effect=Kernel.__call__)
    with counted as launch, t.without_waiting():
        yield
    assert launch.call_count == 1


def reaction(t):
    """A model's rates and their Jacobian, for a function that closes over the device's tensors."""
    from petsctorch.models.mechanism import Tracer
    from petsctorch.models.pointwise import Pointwise
    from petsctorch.models.reaction import Reaction

    def bound(put, compile):
        own, order = put(matrix), put(torch.tensor([2, 0, 0]))

        def rates(y, t, k):
            return (y * y[..., order]) @ own * k[..., None] + (
                y - (-t).exp().log1p()[..., None] + 0.7
            ).sqrt()

        function, y, inputs = Pointwise(rates), put(v), {"k": put(k)}
        first = {"k": inputs["k"][:1]}
        mechanism = Tracer(function, compile=compile).mechanism(y[:1], first, (), 0.1, 0.2)
        return Reaction(function, mechanism, y, inputs)

    matrix, v, k, units = t.random(3, 3), t.random(t.count, 3).abs(), t.random(t.count), t.random(3)
    ours, eager, units = bound(t.put, True), bound(torch.clone, False), units.abs()
    # Neither is a float32, and the bits of the second would fit a 32-bit argument.
    for time, factor, diagonal in ((0.1, -1 / 3, t.random(1, 3)), (0.0, 1.0, t.random(t.count, 3))):
        rates, blocks = t.random(t.count, 3), t.random(t.count, 3, 3)
        there = [t.put(each) for each in (v, units, diagonal, rates, blocks)]
        with _one_launch(t):
            ours.add_rates(*there[:2], time, factor, there[3])
        with _one_launch(t):
            ours.write_blocks(*there[:2], time, there[2], there[4])
        eager.add_rates(v, units, time, factor, rates)
        eager.write_blocks(v, units, time, diagonal, blocks)
        t.close(there[3], rates)
        t.close(there[4], blocks)
    t.holds(not ours.flags.any())
    v[5, 1], v[7, 0] = -1, math.nan
    ours.add_rates(t.put(v), there[1], 0.0, 1.0, there[3])
    t.holds(ours.flags.cpu().nonzero().tolist() == [[5]])
    for span, is_rough in ((1e-4, False), (100, True)):
        times = torch.linspace(0, span, 20, dtype=torch.float64)
        t.holds(bool(ours.has_events(there[0] + 2, there[1] + 1, times).all()) == is_rough)


def strided_views(t):
    """Shifted, interleaved and broadcast views of a box, in both precisions."""
    for seed in (2, 5):
        (flag, found), (is_flagged, expected), tolerance = boxes.check_random_box(
            seed, (2, 3, t.count), lambda values: values.to(t.device, copy=True), terms=3
        )
        t.holds(flag == is_flagged)
        t.holds(torch.allclose(found["out"].cpu(), expected["out"], rtol=tolerance, atol=0))


def norms(t):
    from petsctorch.kernels import norms_triton
    from petsctorch.kernels.norms import column_norms

    values, scales = t.random(2, 17 * t.count, 3)
    values[:, 1], floors = values[:, 1].abs() + 1, np.array([0.1, 0.0, 1 / 3])
    there = t.put(values), t.put(scales)
    scaled = values / (scales.abs() / 7 + torch.from_numpy(floors))
    for given, x in (((there[0],), values), ((*there, 1 / 7, floors), scaled)):
        with mock.patch.object(norms_triton, "_MOST_PROGRAMS", 2):  # Each must loop.
            found = torch.from_numpy(column_norms(*given))
        for ours, theirs in zip(found, (x.amin(0), x.amax(0), x.square().sum(0)), strict=True):
            t.close(ours / theirs, torch.ones(3))
    values[-1, 2] = math.nan
    t.holds(np.isnan(column_norms(t.put(values))[2]).tolist() == [False, False, True])


def graph_of_steps(t):
    """A kernel, cuBLAS and an allocation in one graph, as in a cycle of Multigrid."""
    from petsctorch.codegen.triton.replay import replayed
    from petsctorch.kernels import BlockDiagonal

    blocks, matrix, x = t.shuffled(5), t.random(5 * t.n, 5 * t.n), t.random(5 * t.n)
    operator, there, given = BlockDiagonal(t.put(blocks)), t.put(matrix), t.put(x)
    between, out = torch.empty_like(given), torch.empty_like(given)
    steps = [
        lambda: torch.mv(there, given, out=between),
        lambda: operator.solve(between, out=between),
        lambda: out.copy_(between + 1),
    ]
    for turn, step in enumerate(3 * replayed(steps, lambda: 0, given) if t.compares else (), 1):
        given.copy_(t.put(turn * x))
        step()
        t.close(out, torch.block_diag(*blocks.inverse()) @ matrix @ (turn * x) + 1)
    if t.compares:
        _graphs_come_and_go(t)


def _graph_of_product(matrix, x, out):
    from petsctorch.codegen.triton.replay import replayed

    (step,) = replayed([lambda: out.copy_(matrix @ x)], lambda: 0, x)
    step(), step()
    return step


def _graphs_come_and_go(t):
    """As Multigrid's do with its set-ups: memory stays flat, and those that are left still work."""
    matrix, x = t.random(300, 300), t.random(300)
    there = t.put(matrix), t.put(x), t.put(x)
    graphs, reserved = [_graph_of_product(*there) for _ in range(2)], []
    for _ in range(8):
        graphs = [graphs[1], _graph_of_product(*there)]
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[2], reserved
    torch.cuda.empty_cache()
    there[1].mul_(2)
    graphs[0]()
    t.close(there[2], 2 * matrix @ x, "single")


CHECKS_IN_FLOAT64 = (expression, reaction, strided_views, norms, graph_of_steps)
