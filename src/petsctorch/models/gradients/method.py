"""The time-stepping methods whose adjoint PETSc has."""

from dataclasses import dataclass
from typing import Self

from petsc4py import PETSc

from petsctorch.runtime import libpetsc

_TABLEAUS = {
    "arkimex": (PETSc.TS.getARKIMEXType, PETSc.TS.setARKIMEXType),
    "dirk": (PETSc.TS.getDIRKType, PETSc.TS.setDIRKType),
    "rk": (PETSc.TS.getRKType, PETSc.TS.setRKType),
}
_THETAS = ("beuler", "cn", "theta")


@dataclass(frozen=True)
class Method:
    """A TS's type, with its tableau or its θ and whether that is in the endpoint form."""

    kind: str
    tableau: str = ""
    theta: tuple[float, bool] | None = None

    @classmethod
    def of(cls, ts: PETSc.TS) -> Self:
        """Raises ValueError for a method with no adjoint."""
        kind = ts.getType()
        if kind in _THETAS:
            return cls(kind, theta=(ts.getTheta(), ts.getThetaEndpoint()))
        if kind not in _TABLEAUS:
            *most, last = sorted([*_TABLEAUS, *_THETAS])
            raise ValueError(
                f"-ts_type {kind} has no adjoint; {', '.join(most)} and {last} have one"
                + ", and -ts_type rk -ts_rk_type 1fe is Euler's method" * (kind == "euler")
            )
        return cls(kind, _TABLEAUS[kind][0](ts))

    @property
    def is_explicit(self) -> bool:
        return self.kind == "rk"

    @property
    def is_additive(self) -> bool:
        """Whether its adjoint takes u' = f + g, with no mass matrix."""
        return self.kind in ("arkimex", "dirk")

    def apply_to(self, ts: PETSc.TS) -> None:
        ts.setType(self.kind)
        if self.theta is None:
            _TABLEAUS[self.kind][1](ts, self.tableau)
        elif self.kind == "theta":
            ts.setTheta(self.theta[0])
            ts.setThetaEndpoint(self.theta[1])

    def stages(self, ts: PETSc.TS) -> list[PETSc.Vec]:
        """Return the Vecs that the adjoint of a step reads."""
        return libpetsc.stages_of(ts) + [ts.getSolution()] * (self.theta is not None)
