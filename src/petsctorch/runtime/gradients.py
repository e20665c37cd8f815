"""Say so when a tensor requires a gradient that it will not get."""

import sys
import warnings
from collections.abc import Mapping
from pathlib import Path

_PACKAGE = str(Path(__file__).parents[1])


def wants_gradient(value: object) -> bool:
    """Say whether autograd would follow `value`, or a tensor in its lists, tuples and dicts."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(wants_gradient, value.values() if isinstance(value, Mapping) else value))
    # Whoever has a tensor has imported torch.
    return getattr(value, "requires_grad", False) and sys.modules["torch"].is_grad_enabled()


def warn_of_no_gradient(taker: str, values: Mapping[str, object], advice: str = "") -> None:
    """Warn if any of the named `values` wants a gradient, which `taker` does not give."""
    if names := [name for name, value in values.items() if wants_gradient(value)]:
        warn_user(
            f"{taker} gives no gradient by {', '.join(names)}, for which one is required; "
            f"{advice}{', or ' * bool(advice)}use detach() or torch.no_grad()"
        )


def warn_user(message: str) -> None:
    """Warn, at the line that called petsctorch, or `backward`."""
    ours = _PACKAGE, *getattr(sys.modules.get("torch"), "__path__", ())
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(ours):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
