"""What `scripts/gpu-check` and its workers say to each other."""

from typing import NamedTuple

# The stages, in their order: what tells most, what needs the GPU to itself, and other sizes.
FIRST, TIMED, REST = STAGES = range(3)


class Job(NamedTuple):
    mode: str  # "cuda", "interpret", or an architecture such as "sm_90"
    name: str
    stage: int
    kind: str  # of the function in `runner` that takes the details
    details: tuple
