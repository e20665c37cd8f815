"""On one rank, serial PyClaw's objects and ours hold the same things, and can change class.

So a pickle holds serial PyClaw's classes, which load anywhere, and a script on whole arrays can
step what it has from a pickle or from VisClaw.
"""

from typing import Any, TypeVar

from petsctorch.runtime import solo

_Part = TypeVar("_Part")


def adopt(part: Any, kind: Any) -> None:
    """Turn serial PyClaw's own form of `kind` into ours, if the script is on whole arrays."""
    if solo.current is not None and type(part) is kind.__base__:
        solo.current.settle()
        attributes = dict(vars(part))
        vars(part).clear()
        object.__setattr__(part, "__class__", kind)
        kind.__setstate__(part, attributes)


def as_serial(part: object, kind: type, attributes: dict[str, Any]) -> tuple[Any, ...]:
    """Return what `__reduce__` must for `part` to load as the serial form of `kind`."""
    return object.__new__, (kind.__base__ if type(part) is kind else type(part),), attributes


def shallow_copy(part: _Part) -> _Part:
    """Return what `copy.copy` would, if it did not go by `__reduce__` and change the class."""
    twin = object.__new__(type(part))
    twin.__dict__.update(vars(part))
    return twin


def require_whole(partition: Any) -> None:
    """Raise TypeError if a pickle would hold only a rank's cells."""
    if max(partition.proc_sizes) > 1:
        raise TypeError(
            "a patch that several ranks share cannot be pickled: write a frame, or pickle "
            "state.get_q_global()"
        )
