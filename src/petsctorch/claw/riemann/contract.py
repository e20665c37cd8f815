"""What a user writes in place of a Fortran Riemann solver."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal

Function = Callable[..., Sequence[Any]]
Role = Literal["normal", "transverse", "double_transverse"]

_ACROSS = ("aux_below", "aux", "aux_above", "problem_data", "axis", "normal_axis", "side")
# The arguments that come first, in order, and those that come by name.
POSITIONAL: dict[Role, tuple[str, ...]] = {
    "normal": ("left", "right"),
    "transverse": ("left", "right", "fluctuation"),
    "double_transverse": ("left", "right", "fluctuation"),
}
_NAMED: dict[Role, tuple[str, ...]] = {
    "normal": ("aux_left", "aux_right", "problem_data", "axis"),
    "transverse": _ACROSS,
    "double_transverse": _ACROSS,
}


class RiemannSolver:
    """A Riemann solver in torch, which a PyClaw solver takes in place of a Fortran module.

    Each function treats n interfaces alike and alone. States are float64 tensors of shape
    (num_eqn, n), so that `h, hu = left`, and aux are (num_aux, n). A vector that is returned is
    such a tensor, or a list of (n,) tensors and numbers. Of the arguments after the `*` below, a
    function gets those that it names. Axes count from 0.

    The numbers and arrays in `problem_data` come as float64 tensors, so that they can change at no
    cost. A function that needs Python's own numbers gets those, and is traced again for new ones.

    Args:
        normal: `(left, right, *, aux_left, aux_right, problem_data, axis)`. It returns a list of
            the waves, the vector of their speeds and, if it wishes, the fluctuations that go left
            and right. By default each wave goes where its speed takes it.
        transverse: `(left, right, fluctuation, *, aux_below, aux, aux_above, problem_data, axis,
            normal_axis, side)`, for unsplit steps. The fluctuation has left an interface along
            `normal_axis`, into the cell on its left (`side` 0) or right (1), whose aux is `aux`.
            The function returns the parts that go down and up along `axis`, towards `aux_below`
            and `aux_above`. They must be linear in the fluctuation.
        double_transverse: In 3D, this splits each of those parts again, along the third axis and
            with the aux of the cell that it has entered. By default `transverse` does.
        fwave: Whether the waves are jumps in the flux, not in the state.
        name: What messages call it. By default, the name of `normal`.
    """

    def __init__(
        self,
        normal: Function,
        transverse: Function | None = None,
        double_transverse: Function | None = None,
        *,
        fwave: bool = False,
        name: str | None = None,
    ) -> None:
        self.normal, self.transverse, self.double_transverse = normal, transverse, double_transverse
        self.fwave = fwave
        # PyClaw reads this of a module.
        self.__name__: str = name or str(getattr(normal, "__name__", type(normal).__name__))
        for role in POSITIONAL:
            if role == "normal" or getattr(self, role) is not None:
                named_arguments(getattr(self, role), role)

    def __repr__(self) -> str:
        return f"RiemannSolver({self.__name__})"


def named_arguments(function: Function, role: Role) -> tuple[str, ...]:
    """Return the arguments that a Riemann solver's function asks for by name."""
    return asked_for(function, f"the {role} Riemann solver", POSITIONAL[role], _NAMED[role])


def asked_for(
    function: Callable[..., Any], title: str, first: Sequence[str], offered: Sequence[str]
) -> tuple[str, ...]:
    """Return those of the `offered` arguments that a function takes after the `first`."""
    if not callable(function):
        raise TypeError(f"{title} must be a function, not {function!r}")
    signature = inspect.signature(getattr(function, "forward", function))
    takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    names = tuple(name for name in offered if takes_all or name in signature.parameters)
    try:
        signature.bind(*first, **dict.fromkeys(names))
    except TypeError as error:
        raise TypeError(
            f"{title} must take ({', '.join(first)}), then any of {', '.join(offered)} by name; "
            f"it takes {signature}: {error}"
        ) from None
    return names
