"""Store the slow operations that neighbouring cells or different stages would each repeat.

A Riemann solver takes the root of both depths, and so each cell's twice. A transverse solver takes
Roe's averages again. Divisions and roots are most of a step's time on a CPU.
"""

from collections.abc import Sequence

from petsctorch.claw.sweeps.stages import outputs_of
from petsctorch.claw.sweeps.stencil import HERE, Field, Offset, Read, Stencil, moved
from petsctorch.codegen.graph import COMPARISONS

_FAST = {"input", "add", "mul", "neg", "abs", "where", "floor", "maximum", "minimum", *COMPARISONS}

# The fields that a node is computed from, and where.
Support = frozenset[tuple[str, Offset]]


def with_reuse(stencil: Stencil) -> dict[str, Field]:
    """Return the stencil's fields, and more, which hold what would be computed more than once."""
    graph = stencil.graph
    needed = {name: graph.needed_by(outputs_of(field)) for name, field in stencil.fields.items()}
    originals = _originals(stencil, sorted(set().union(*needed.values())))
    uses: dict[int, int] = {}
    for node in (node for nodes in needed.values() for node in nodes if node in originals):
        uses[originals[node][0]] = uses.get(originals[node][0], 0) + 1
    repeated = [node for node, count in uses.items() if count > 1]
    # Moving these has made new nodes within them.
    originals |= _originals(stencil, graph.needed_by(repeated))
    supports = _supports(stencil, graph.needed_by(repeated))
    # One stage takes all those of one support, so it reads only stages of smaller ones.
    groups = dict.fromkeys(sorted((supports[node] for node in repeated), key=len, reverse=True))
    names = {support: f"common{at}" for at, support in enumerate(groups)}
    members: dict[Support, list[int]] = {support: [] for support in groups}

    def rewritten(results: Sequence[int], own: Support | None = None) -> list[int]:
        live, replacements = set(results), {}
        for node in reversed(graph.needed_by(results)):
            original, offset = originals.get(node, (node, HERE))
            if node in live and uses.get(original, 0) > 1 and supports[original] != own:
                kept = members[supports[original]]
                kept += [original] * (original not in kept)
                read = Read(names[supports[original]], kept.index(original), offset)
                replacements[node] = stencil.node_of(read)
            elif node in live:
                live.update(graph.nodes[node].operands)
        return graph.substituted(results, replacements)

    fields = {}
    for name, field in stencil.fields.items():
        nodes = rewritten(outputs_of(field))
        peak = field.peak and field.peak._replace(node=nodes.pop())
        fields[name] = Field(nodes, peak)
    return fields | {names[each]: Field(rewritten(members[each], each)) for each in groups}


def _supports(stencil: Stencil, nodes: Sequence[int]) -> dict[int, Support]:
    """`nodes` are in order, with all that they need."""
    supports: dict[int, Support] = {}
    for node in nodes:
        read, operands = stencil.reads.get(node), stencil.graph.nodes[node].operands
        own = frozenset([(read.field, read.offset)] if read else [])
        supports[node] = own.union(*(supports[each] for each in operands))
    return supports


def _originals(stencil: Stencil, nodes: Sequence[int]) -> dict[int, tuple[int, Offset]]:
    """Give each slow node as another, whose reads end at its own cell, at some offset."""
    by_offset: dict[Offset, list[int]] = {}
    for node, support in _supports(stencil, nodes).items():
        if support and stencil.graph.nodes[node].operation not in _FAST:
            last = tuple(map(max, zip(*(offset for _, offset in support), strict=True)))
            by_offset.setdefault(last, []).append(node)
    return {
        node: (original, offset)
        for offset, some in by_offset.items()
        for node, original in zip(
            some, stencil.shifted_nodes(some, moved(HERE, offset, -1)), strict=True
        )
    }
