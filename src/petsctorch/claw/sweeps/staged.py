"""Run stages one after another, on whole fields: in Triton, plain torch, or round eager calls."""

import math
from collections.abc import Mapping, Sequence

import torch

from petsctorch.claw.riemann.calling import Data
from petsctorch.claw.sweeps.slabs import Array
from petsctorch.claw.sweeps.stages import PEAK, STORED, Schedule, Stage
from petsctorch.claw.sweeps.stencil import HERE, RESULT, Offset, Q, Read, moved
from petsctorch.codegen.boxwise import Boxwise

# The fields take about ten times the memory of q, so they are held for a slab of so many cells.
# On a GPU that is enough to hide the launches.
CELLS_IN_A_SLAB = {"cpu": 1 << 14, "cuda": 1 << 22}
_THINNEST = 8


class Staged:
    """A `Runner`. A field is (entries, z, y, x), and is freed after its last use."""

    def __init__(self, schedule: Schedule, num_dim: int, device: torch.device) -> None:
        self._schedule, self._axis, self.reach = schedule, num_dim - 1, schedule.reach
        self._cells = CELLS_IN_A_SLAB.get(device.type, CELLS_IN_A_SLAB["cuda"])
        self._stages = {stage.name: stage for stage in schedule.stages}
        self._peaked = [s for s in schedule.stages if not s.function and PEAK in s.program.outputs]
        self._last_use = {
            field: stage.name for stage in schedule.stages for field, _ in stage.reads
        }
        last_reads = dict(schedule.stages[-1].reads).get(Q, ())
        self._needs_no_copy = not schedule.in_place or all(
            read.offset == HERE for read in last_reads
        )
        self._kernels: dict[object, dict[str, Boxwise]] = {}

    def layers(self, extent: Offset) -> int | None:
        layers = max(self._cells // math.prod(extent[: self._axis]), _THINNEST)
        return None if self._needs_no_copy and layers >= extent[self._axis] else layers

    def __call__(
        self, arrays: Mapping[str, Array], extent: Offset, numbers: Sequence[float], data: Data
    ) -> torch.Tensor:
        kernels = self._kernels.setdefault((extent, *(a.strides for a in arrays.values())), {})
        tensors = {name: a.entries[a.start - self._lead(name, a) :] for name, a in arrays.items()}
        named = dict(zip(self._schedule.numbers, numbers, strict=True))
        like = tensors[RESULT]
        # Side by side, the peaks of all stages take one reduction.
        counts = [math.prod(_shape(stage, extent)) for stage in self._peaked]
        peaks = like.new_empty(sum(counts))
        places = dict(zip((stage.name for stage in self._peaked), peaks.split(counts), strict=True))
        for stage in self._schedule.stages:
            shape = _shape(stage, extent)
            if stage.function:
                arguments = tensors[stage.reads[0][0]].view(-1, math.prod(shape))
                tensors[stage.name] = stage.function(arguments, data)
            else:
                if stage.name not in kernels:
                    kernels[stage.name] = self._bound(stage, arrays, extent)
                if stage.name != RESULT:
                    tensors[stage.name] = like.new_empty((stage.size, *shape))
                outputs = {STORED: tensors[stage.name]}
                if stage.name in places:
                    outputs[PEAK] = places[stage.name]
                kernels[stage.name](**tensors, **outputs, **named)
            for field, _ in stage.reads:
                if self._last_use[field] == stage.name:
                    del tensors[field]
        return peaks.amax()

    def _lead(self, name: str, array: Array) -> int:
        """Return how many of an array's entries are used before the start of the result's box."""
        return 0 if name == RESULT else -array.distance(self.reach.lower)

    def _bound(self, stage: Stage, arrays: Mapping[str, Array], extent: Offset) -> Boxwise:
        shape = _shape(stage, extent)
        memory = torch.empty(1 << 50, dtype=torch.float64, device="meta")

        def view(read: Read) -> torch.Tensor:
            corner = moved(stage.margins.lower, read.offset)
            if read.field in arrays:
                array = arrays[read.field]
                start = self._lead(read.field, array) + read.entry
            else:
                writer = self._stages[read.field]
                nz, ny, nx = _shape(writer, extent)
                array, start = Array(memory, 0, (1, nx, nx * ny)), read.entry * nx * ny * nz
                corner = moved(corner, writer.margins.lower, -1)
            return memory.as_strided(shape, array.strides[::-1], start + array.distance(corner))

        views = {field: list(map(view, reads)) for field, reads in stage.reads}
        views[STORED] = [view(Read(stage.name, entry, HERE)) for entry in range(stage.size)]
        views[PEAK] = [memory[: math.prod(shape)].view(shape)]
        return Boxwise(stage.program, views)


def _shape(stage: Stage, extent: Offset) -> Offset:
    return moved(extent, stage.margins.widths())[::-1]
