"""Check the stencil product and the sparse sweeps against dense algebra."""

import torch

from petsctorch.codegen.backends import forced, forced_backend
from petsctorch.kernels.block_diagonal._protocol import SPARSE_BLOCKS
from petsctorch.kernels.coefficients import FULL_KIND, Term, promoted
from petsctorch.kernels.ilu import BlockFactors, Method
from petsctorch.kernels.ilu._protocol import ILU
from petsctorch.kernels.ilu._rows import Segment, sorted_pattern
from petsctorch.kernels.stencil._protocol import STENCIL


def stencil(t):
    shape, halo = (2, 2, t.count + 20, t.n), (2, 1, 3, t.n)
    sources, nx = [t.random(*shape), t.random(*halo)], shape[2]
    # Coefficients of each kind, some constant, on boxes that are shifted or lie in a halo.
    terms = [
        (t.random(*shape, t.n).mT, shape[:3], (0, 0, 0), 0, (0, 0, 0)),
        (t.random(1, 1, 1), (2, 2, nx - 1), (0, 0, 1), 0, (0, 0, 0)),
        (t.random(1, 1, nx, t.n), (1, 2, nx), (0, 0, 0), 0, (1, 0, 0)),
        (t.random(2, 1, 2), (2, 1, 2), (0, 1, 4), 1, (0, 0, 1)),
    ]
    expected, given = torch.zeros(shape, dtype=torch.float64), []
    for values, box, target, source, origin in terms:
        term = Term(t.put(values).expand(*box, *values.shape[3:]), target, source, origin)
        given.append(term)
        x = sources[source][term.box(origin)]
        expected[term.box(target)] += (promoted(values, 3, FULL_KIND, t.n) @ x[..., None])[..., 0]
    out, sources = t.put(torch.full(shape, torch.nan)), list(map(t.put, sources))
    kernels = STENCIL.pick(out, t.n)
    plan = kernels.prepare(given, [shape, halo])
    with t.without_waiting():
        kernels.multiply(plan, sources, out)
    t.close(out, expected)
    values, last = t.random(2, 2, nx - 1), t.n - 1
    entries = [Term(t.put(values), (0, 0, 1), 0, (0, 0, 0), at) for at in ((0, last), (last, 0))]
    kernels.multiply(kernels.prepare(entries, [shape, halo]), sources, out)
    expected.zero_()
    for row in (0, last):
        expected[:, :, 1:, row] += values * sources[0].cpu()[:, :, :-1, last - row]
    t.close(out, expected)


def blocks_of_sparse_rows(t):
    """Read consecutive blocks from scalar rows, and listed ones from rows of 2 × 2 blocks."""
    for inner, firsts in [(1, range(2, 2 + 5 * t.n, t.n)), (2, [1, 2 * t.n, 4 * t.n + 1])]:
        rows = (5 * t.n + 4) // inner
        kept = t.random(rows, rows) > -0.5
        kept[2] = False
        blocks = t.random(rows, rows, inner, inner) * kept[..., None, None]
        matrix = blocks.transpose(1, 2).reshape(rows * inner, -1)
        expected = torch.stack([matrix[at : at + t.n, at : at + t.n] for at in firsts])
        out = t.put(torch.full(expected.shape, torch.nan))
        SPARSE_BLOCKS.pick(out, t.n).read(
            *_compressed(t, blocks, kept), 2 if inner == 1 else torch.tensor(firsts).int(), out
        )
        t.holds(torch.equal(out.cpu().double(), expected))


def stencil_of_sparse_rows(t):
    """Multigrid's reader against plain torch: on a ring, by blocks, and with another's columns."""
    from petsctorch.kernels.multigrid import Key, Operator, Pattern, Space, SparsePart, read_rows

    sizes, n = (9, 2, 3), 2
    points = torch.cartesian_prod(*map(torch.arange, sizes[::-1])).flip(1)
    offsets = [(0, 0, 0), (-1, 0, 0), (2, 0, 0), (0, 1, 0), (0, -1, 2)]
    pattern = Pattern.of(n, [Key(at, i, j) for at in offsets for i, j in ((0, 0), (0, 1), (1, 1))])
    for inner, is_mapped in ((1, False), (2, True)):
        rows = len(points) * n // inner
        kept = t.random(rows, rows) > 0.3
        kept[5] = False
        parts = list(_compressed(t, t.random(rows, rows, inner, inner).clamp(min=-1) + 1, kept))
        # The columns are then those of the next rank along y.
        places = torch.nn.functional.pad(points + torch.tensor([0, 1, 0]), (0, 1))
        results = []
        for device, backend in ((t.device, forced_backend()), ("cpu", "torch")):
            box, device = tuple(map(range, sizes)), torch.device(device)
            space = Space((9, 4, 3), (True, False, False), box, device, lambda *_: [])
            operator = Operator(space, pattern, torch.float32 if is_mapped else torch.float64)
            with forced(backend):
                missed = read_rows([SparsePart(*parts, places if is_mapped else None)], operator)
            results.append((missed.keys(), operator.links.data.cpu(), operator.sums.data.cpu()))
        (keys, links, sums), expected = results
        t.holds(keys == expected[0] and None in keys and links.any() and links.equal(expected[1]))
        t.close(sums, expected[2])


def _compressed(t, blocks, kept):
    starts = torch.cat([torch.zeros(1), kept.sum(1).cumsum(0)]).int()
    return map(t.put, (starts, kept.nonzero()[:, 1].int(), blocks[kept].mT.contiguous()))


def _sweeps(t, kind, last_stored, transposes):
    """Sweep over three batches of uncoupled rows, in two segments that cut the second batch."""
    count, n = min(t.count, 101), t.n
    edges, cut = [0, count // 5, count - 2, count], count // 2
    batch = torch.bucketize(torch.arange(count), torch.tensor(edges), right=True)
    coupled = (t.random(count, count).argsort(1) < 4) & (batch[:, None] != batch)
    pattern, _ = sorted_pattern(*coupled.nonzero().T, count)
    couplings = (t.random(len(pattern.columns), *(n,) * kind) / (8 * n)).float().double()
    inverses = t.dominant(count).float().double() / 2

    matrix = torch.zeros(count, n, count, n, dtype=torch.float64)
    matrix[pattern.rows(), :, pattern.columns] = promoted(couplings, 1, FULL_KIND, n).mT
    matrix, inverse = matrix.view(count * n, -1), torch.block_diag(*inverses.mT)
    diagonal = torch.linalg.inv(inverse)
    matrix = (diagonal + matrix.tril()) @ inverse @ (diagonal + matrix.triu())

    segments = []
    for first, last, stored in [(0, cut, t.dtype), (cut, count, last_stored)]:
        parts = [couplings[at[first] : at[last]] for at in pattern.starts]
        own, *triangles = (t.put(part).to(stored) for part in (inverses[first:last], *parts))
        segments.append(Segment(first, last, own, tuple(triangles)))
    out = t.put(torch.zeros(count * n))
    kernels = ILU.pick(out, n)
    plan = kernels.prepare(type(pattern)(*map(t.put, pattern)), segments, edges, t.dtype)
    for transpose in transposes:
        # On a GPU the second solve captures a graph, and the third replays it.
        for _ in range(3 if torch.cuda.is_available() else 1):
            x = t.random(count * n)
            out.copy_(x)
            with t.without_waiting():
                kernels.solve(plan, out, out, transpose)
            t.close(out, torch.linalg.solve(matrix.T if transpose else matrix, x))


def sweeps(t):
    _sweeps(t, FULL_KIND, t.dtype, [False, True])


def narrow_sweeps(t):
    _sweeps(t, 1, torch.float32, [False])
    _sweeps(t, 0, t.dtype, [True])


def incomplete_factors(t):
    """ILU(0) of a block-tridiagonal matrix is exact, and by colours it is so for two rows."""
    for length, colours in [(4, False), (2, True)]:
        kept = (torch.arange(length)[:, None] - torch.arange(length)).abs() <= 1
        blocks = t.random(length, length, t.n, t.n) * kept[..., None, None] / (8 * t.n)
        blocks[range(length), range(length)] = t.shuffled(length)
        starts, columns, values = _compressed(t, blocks, kept)
        factors = BlockFactors(t.n, values, Method(colours=colours))
        factors.update_from_rows(starts, columns, values)
        matrix, x = blocks.transpose(1, 2).reshape(length * t.n, -1), t.random(length * t.n)
        given = t.put(x)
        with t.without_waiting():
            factors.solve(given, given, False)
        t.close(given, torch.linalg.solve(matrix, x))


CHECKS = [stencil, blocks_of_sparse_rows, sweeps]
CHECKS_IN_FLOAT64 = [stencil_of_sparse_rows]
CHECKS_AT_ONE_SIZE = [narrow_sweeps, incomplete_factors]
