"""Turn a stencil's fields into programs, each with the box on which it must run."""

from collections.abc import Mapping
from typing import NamedTuple

from petsctorch.claw.sweeps.stencil import (
    RESULT,
    SOURCES,
    Eager,
    Field,
    Margins,
    Read,
    Stencil,
    hull,
)
from petsctorch.codegen.program import Program

# The outputs of a stage's program.
STORED, PEAK = "stored", "peak"


class Stage(NamedTuple):
    """Computes the `size` entries of the field `name`, by its `function` if it has one.

    The program has an input for each field that it `reads`, and one for each number.
    """

    name: str
    size: int
    margins: Margins
    program: Program
    reads: tuple[tuple[str, tuple[Read, ...]], ...]
    function: Eager | None


class Schedule(NamedTuple):
    """Stages in order, of which the last gives the result, and the boxes of q and aux they read."""

    stages: tuple[Stage, ...]
    sources: tuple[tuple[str, Margins], ...]
    numbers: tuple[str, ...]
    # Whether the result overwrites q.
    in_place: bool

    @property
    def reach(self) -> Margins:
        """The box that holds all others."""
        return hull([*(s.margins for s in self.stages), *(box for _, box in self.sources)])


def scheduled(stencil: Stencil, fields: Mapping[str, Field], *, in_place: bool) -> Schedule:
    """Keep the fields that the result and the peaks need."""
    reads = {name: stencil.reads_of(outputs_of(field)) for name, field in fields.items()}
    order: list[str] = []

    def visit(name: str) -> None:
        if name not in order and name not in SOURCES:
            for read in reads[name].values():
                visit(read.field)
            order.append(name)

    peaks = {name: field.peak.margins for name, field in fields.items() if field.peak}
    for name in (*peaks, RESULT):
        visit(name)
    boxes = {RESULT: Margins(), **peaks}
    for name in reversed(order):
        assert boxes[name] == peaks.get(name, boxes[name]), "a peak is taken over its stage's box"
        for source, offset in {(read.field, read.offset) for read in reads[name].values()}:
            needed = boxes[name].shifted(offset)
            boxes[source] = hull([needed, boxes.get(source, needed)])

    numbers = {f"number{at}": [node] for at, node in enumerate(stencil.numbers)}
    stages = []
    for name in order:
        field = fields[name]
        inputs: dict[str, list[int]] = {}
        for node, read in sorted(reads[name].items(), key=lambda pair: pair[1]):
            inputs.setdefault(read.field, []).append(node)
        outputs = {STORED: field.nodes} if field.nodes else {}
        outputs |= {PEAK: [field.peak.node]} if field.peak else {}
        # Fused products would round otherwise than torch and Clawpack, and break symmetries.
        program = Program(stencil.graph, inputs | numbers, outputs, may_fuse=False)
        listed = tuple((f, tuple(stencil.reads[n] for n in nodes)) for f, nodes in inputs.items())
        size = field.size or len(field.nodes)
        stages.append(Stage(name, size, boxes[name], program, listed, field.function))
    sources = tuple((name, boxes[name]) for name in SOURCES if name in boxes)
    return Schedule(tuple(stages), sources, tuple(numbers), in_place)


def outputs_of(field: Field) -> list[int]:
    return [*field.nodes, *([field.peak.node] if field.peak else [])]
