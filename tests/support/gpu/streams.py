"""Checks that mean something only on a real GPU."""

import numpy as np
import torch

from petsctorch import kernels


def streamed_batches(t):
    blocks = t.shuffled(20 * t.count).to(t.dtype)
    stack, budget = blocks.numpy().copy(), blocks.nbytes
    kernels.map_batches(kernels.inverse, stack, out=stack, budget=budget, device="cuda")
    t.close(torch.from_numpy(stack), torch.linalg.inv(blocks.double()))

    # A function that never waits for the device, is slow there, and reuses its result's memory.
    result = t.put(blocks)

    def doubled(batch):
        torch.cuda._sleep(10**6)
        return torch.mul(batch, 2, out=result[: len(batch)])

    out = np.zeros_like(stack)
    kernels.map_batches(doubled, blocks, out=out, budget=budget, device="cuda")
    t.close(torch.from_numpy(out), 2 * blocks.double())


def side_stream_and_graph(t):
    blocks, x = t.shuffled(t.count), t.random(t.count, t.n)
    operator, given = kernels.BlockDiagonal(t.put(blocks)), t.put(x)
    out = operator.solve(given)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        operator.solve(given.mul_(2), out=out)
    stream.synchronize()
    t.close(out, torch.linalg.solve(blocks, 2 * x))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        operator.solve(given, out=out)
    given.mul_(2)
    graph.replay()
    t.close(out, torch.linalg.solve(blocks, 4 * x))


def offsets_beyond_32_bits(t):
    """Solve with 2.3e9 entries of blocks, which take 9 GB in float32."""
    count, period = 36_000_000, 1000
    if torch.cuda.mem_get_info()[0] < 28e9:
        raise t.Unavailable("needs 28 GB of free device memory")
    blocks, x = t.dominant(period), t.random(period, 8, 1)
    stack, given = (t.put(values).repeat(count // period, 1, 1) for values in (blocks, x))
    found = kernels.solve_triangular(stack, given, upper=True)
    t.close(found[-period:], torch.linalg.solve_triangular(blocks, x, upper=True))
    operator = kernels.BlockDiagonal(stack, factor="inverse", keep_blocks=False)
    t.close(operator.solve(given, out=found)[-period:], torch.linalg.solve(blocks, x))


CHECKS_ON_A_GPU = [streamed_batches, side_stream_and_graph, offsets_beyond_32_bits]
