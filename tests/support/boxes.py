"""Random programs on random strided views, with what plain torch makes of them."""

import random

import torch

from petsctorch.codegen.boxwise import Boxwise
from petsctorch.codegen.graph import Graph
from petsctorch.codegen.program import FLAG, Program


def cut(storage, shape, step, places):
    """Views of the (z, y, x, entry) `storage`, which has a margin, at (shift, entry)."""
    nz, ny, nx = shape
    return [
        storage[k : k + nz, j : j + ny, i : i + nx * step : step, entry]
        for (k, j, i), entry in places
    ]


def check_random_box(seed, shape, put=torch.clone, terms=6, dofs=(1, 1, 2, 3, 5, 9, 12)):
    """The layout depends on the seed alone. All memory is compared, also what must not change."""
    choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    dtype = choose.choice([torch.float32, torch.float64])
    storages, layouts = {}, {}
    for name in ("a", "b", "out"):
        dof, step = choose.choice(dofs), choose.choice([1, 1, 2])
        size = shape[0] + 2, shape[1] + 2, shape[2] * step + 3, dof
        stored = choose.choice([torch.float32, torch.float64])
        storages[name] = torch.rand(size, generator=generator, dtype=stored)
        shifts = [[choose.randrange(3) for _ in range(3)] for _ in range(1 if name == "out" else 3)]
        entries = range(dof) if seed % 2 else choose.sample(range(dof), (dof + 1) // 2)
        layouts[name] = step, [(shift, entry) for shift in shifts for entry in entries]
    storages["along"] = torch.rand(3, max(*shape, 1), generator=generator, dtype=torch.float64)
    storages["fixed"] = torch.rand(2, generator=generator, dtype=torch.float64)

    def views_of(arrays):
        z, y, x = (row[:n] for row, n in zip(arrays["along"], shape, strict=True))
        views = {name: cut(arrays[name], shape, *layout) for name, layout in layouts.items()}
        axes = [z[:, None, None], y[:, None], x]
        return views | {"along": axes, "fixed": list(arrays["fixed"]), "old": views["out"]}

    graph, views = Graph(), views_of(storages)
    inputs = {name: [graph.input() for _ in views[name]] for name in views if name != "out"}
    inputs["t"], views["t"] = [graph.input()], [torch.tensor(0.3, dtype=torch.float64)]
    nodes, values = [], []
    for old, before in zip(inputs["old"][::-1], views["old"][::-1], strict=True):
        node, value = graph.apply("exp", old), before.double().exp()
        for _ in range(terms):
            pair = [
                (name, choose.randrange(len(inputs[name]))) for name in choose.sample([*inputs], 2)
            ]
            node = graph.add(node, graph.multiply(*(inputs[name][at] for name, at in pair)))
            value = value + torch.mul(*(views[name][at].double() for name, at in pair))
        nodes.append(graph.multiply(node, graph.constant(0.7)))
        values.append(0.7 * value)
    # Lanes beyond the end of a row hold zeros, which must not raise the flag.
    flag = graph.apply("gt", graph.constant(0.01), inputs["a"][0])
    is_flagged = bool((views["a"][0] < 0.01).any())
    program = Program(graph, inputs, {"out": nodes, FLAG: [flag]})

    there = {name: put(storage) for name, storage in storages.items()}
    template = there | {"a": torch.empty_like(storages["a"], device="meta")}
    found = Boxwise(program, views_of(template), dtype)(a=there["a"], t=0.3)
    for view, value in zip(views["out"], values, strict=True):
        view.copy_(value)
    is_wide = dtype == storages["out"].dtype == torch.float64
    return (found, there), (is_flagged, storages), 1e-14 if is_wide else 2e-6
