"""Gather factors that all cells share, so that a kernel multiplies by each product once.

k (s a - s b) becomes (k s) (a - b). That rounds differently, but cancels no less exactly.
"""

from collections.abc import Collection, Sequence

from petsctorch.codegen.graph import ONE, Graph


def factored(
    graph: Graph, results: Sequence[int], unknowns: Collection[int], shared: Collection[int]
) -> list[int]:
    """Return `results`, rearranged where they depend on `unknowns`. `shared` are inputs."""
    # Each node that depends on the unknowns is the product of an own part and a shared factor.
    parts = {node: (node, ONE) for node in unknowns}
    is_shared = {*shared, *graph.constants, *graph.weights}

    def whole(node: int) -> int:
        return graph.multiply(*parts[node]) if node in parts else node

    def split(node: int) -> tuple[int, int]:
        return parts.get(node, (ONE, node) if node in is_shared else (node, ONE))

    for node in graph.needed_by(results):
        operation, operands = graph.nodes[node]
        if not any(each in parts for each in operands):
            if operands and is_shared.issuperset(operands):
                is_shared.add(node)
            continue
        owns, factors = zip(*map(split, operands), strict=True)
        if operation == "mul":
            parts[node] = graph.multiply(*owns), graph.multiply(*factors)
        elif operation == "neg" or (operation == "add" and factors[0] == factors[1]):
            parts[node] = graph.apply(operation, *owns), factors[0]
        else:
            parts[node] = graph.apply(operation, *map(whole, operands)), ONE
    return list(map(whole, results))
