"""The settings of the methods, under PyClaw's names."""

from typing import NamedTuple

from petsctorch.claw.sweeps.limiters import LIMITERS
from petsctorch.claw.sweeps.weno import RECONSTRUCTIONS

_TRANSVERSE_WAVES = {2: (0, 1, 2), 3: (0, 10, 11, 20, 21, 22)}


class Classic(NamedTuple):
    """Wave propagation. There is one limiter for each wave, or one for all."""

    order: int = 2
    limiters: tuple[int, ...] = (1,)
    transverse_waves: int = 0
    fwave: bool = False
    num_ghost: int = 2
    index_capa: int = -1

    def obstacle(self, num_dim: int) -> str | None:
        """Return why there is no kernel for these settings, if there is none."""
        if self.order not in (1, 2):
            return f"order must be 1 or 2, not {self.order}"
        if not set(self.limiters) <= set(LIMITERS):
            return f"limiters must be among {tuple(LIMITERS)}, not {self.limiters}"
        if num_dim > 1 and self.transverse_waves not in (known := _TRANSVERSE_WAVES[num_dim]):
            return f"transverse_waves must be among {known}, not {self.transverse_waves}"
        if self.num_ghost < 2:
            return f"wave propagation needs 2 ghost cells, not {self.num_ghost}"
        return None


class SharpClaw(NamedTuple):
    """Fifth-order WENO on each component of q."""

    lim_type: int = 2
    fwave: bool = False
    num_ghost: int = 3
    index_capa: int = -1

    def obstacle(self, num_dim: int) -> str | None:
        """Return why there is no kernel for these settings, if there is none."""
        if self.lim_type not in RECONSTRUCTIONS:
            return f"lim_type must be among {tuple(RECONSTRUCTIONS)}, not {self.lim_type}"
        if self.num_ghost < 3:
            return f"WENO5 needs 3 ghost cells, not {self.num_ghost}"
        return None
