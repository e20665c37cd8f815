"""Check what the compiler makes of torch functions, against eager torch on the host."""

import contextlib
import math
from unittest import mock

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


CHECKS_IN_FLOAT64 = (expression, reaction, strided_views)
