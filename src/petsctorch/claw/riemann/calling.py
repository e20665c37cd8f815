"""Call one of a Riemann solver's functions eagerly, and check what it returns."""

import contextlib
import numbers
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from petsctorch.claw.riemann.contract import POSITIONAL, Function, Role
from petsctorch.codegen.tracing.calls import Widening

Data = Mapping[str, Any]

# Each entry of an array up to this size is an argument of the kernel.
_MOST_ENTRIES = 64


def as_reals(value: object) -> np.ndarray | None:
    """Return a real number or an array of them as float64, and None for anything else."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().numpy()
    if isinstance(value, list | tuple):
        parts = [as_reals(each) for each in value]
        shapes = {None if part is None else part.shape for part in parts}
        return np.array(parts) if len(shapes) == 1 and None not in shapes else None
    if not isinstance(value, numbers.Real | np.ndarray):
        return None
    array = np.asarray(value)
    return array.astype(np.float64) if array.dtype.kind in "fiu" else None


def as_variable(value: object) -> np.ndarray | None:
    """Return the reals of a value that a kernel can take as arguments."""
    reals = as_reals(value)
    return reals if reals is not None and reals.size <= _MOST_ENTRIES else None


def fingerprint(data: Data, key: str, *, is_variable: bool) -> Hashable:
    """Return what must stay the same about an entry of `problem_data` for a trace to hold."""
    if key not in data:
        return None
    value = data[key]
    if isinstance(value, Mapping):
        return tuple((name, fingerprint(value, name, is_variable=False)) for name in value)
    if (reals := as_reals(value)) is None:
        return repr(value)
    return reals.shape if is_variable else (reals.shape, reals.tobytes())


class ProblemData(Mapping[str, Any]):
    """`problem_data` as a function sees it: with tensors on `device`, or as it is if that is None.

    Attributes:
        asked: The keys that the function has asked for, present or not.
    """

    def __init__(
        self, data: Data, device: torch.device | None, given: Mapping[str, torch.Tensor] = {}
    ) -> None:
        self._data, self._device, self._given = data, device, given
        self.asked: dict[str, None] = {}

    def __getitem__(self, key: str) -> Any:
        self.asked[key] = None
        if key in self._given:
            return self._given[key]
        if key not in self._data:
            raise KeyError(f"the Riemann solver needs problem_data[{key!r}], which is not set")
        reals = None if self._device is None else as_reals(self._data[key])
        return self._data[key] if reals is None else torch.tensor(reals, device=self._device)

    def __iter__(self) -> Iterator[str]:
        return iter(self._data)

    def __len__(self) -> int:
        return len(self._data)


@dataclass(frozen=True)
class Call:
    """A function, with the arguments that it names, and the values of those that are integers."""

    function: Function
    role: Role
    names: tuple[str, ...]
    integers: tuple[tuple[str, int], ...]

    def __hash__(self) -> int:
        return hash((id(self.function), self.role, self.integers))

    def __call__(self, arrays: Mapping[str, torch.Tensor], data: Data) -> list[torch.Tensor]:
        """Take (entries, n) arrays, which may be changed, and return results of shape (..., n).

        They are the waves, their speeds and any fluctuations, or else the parts down and up.
        """
        given = {**arrays, **dict(self.integers), "problem_data": data}
        first, like = [arrays[name] for name in POSITIONAL[self.role]], arrays["left"]
        with torch.no_grad(), _making_float64(), Widening():
            results = self.function(*first, **{name: given[name] for name in self.names})
        size = len(like)
        if self.role != "normal":
            self._require(results, (2,), "(down, up)")
            return [self._vector(each, size, like, "each part") for each in results]
        self._require(results, (2, 4), "(waves, speeds) or (waves, speeds, amdq, apdq)")
        waves, speeds, *fluctuations = results
        # In a square tensor, waves and equations could be mistaken for each other.
        if not (isinstance(waves, list | tuple) and waves):
            raise TypeError(
                f"the normal Riemann solver must return its waves in a list, with a vector for "
                f"each, not {_described(waves)}"
            )
        return [
            torch.stack([self._vector(wave, size, like, "each wave") for wave in waves]),
            self._vector(speeds, len(waves), like, "the speeds"),
            *(self._vector(each, size, like, "each fluctuation") for each in fluctuations),
        ]

    def _require(self, results: object, lengths: Sequence[int], form: str) -> None:
        if not (isinstance(results, list | tuple) and len(results) in lengths):
            raise TypeError(
                f"the {self.role} Riemann solver must return {form}, not {_described(results)}"
            )

    def _vector(self, vector: Any, size: int, like: torch.Tensor, what: str) -> torch.Tensor:
        count = like.shape[1]
        is_tensor = isinstance(vector, torch.Tensor)
        if vector.ndim == 2 if is_tensor else _holds_reals(vector):
            entries = [torch.as_tensor(x, dtype=like.dtype, device=like.device) for x in vector]
            shapes = [entry.shape for entry in entries]
            if len(entries) == size and set(shapes) <= {(), (1,), (count,), (1, count)}:
                return torch.stack([entry.reshape(-1).expand(count) for entry in entries])
        raise ValueError(
            f"the {self.role} Riemann solver must give {what} as a tensor of shape ({size}, n), or "
            f"as a list of {size} numbers or tensors of shape (n,); with n = {count} it gave "
            f"{_described(vector)}"
        )


@contextlib.contextmanager
def _making_float64() -> Iterator[None]:
    """Otherwise `torch.zeros(n)` or `torch.where(c, 0.1, 0.2)` would lose half the digits."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _holds_reals(vector: object) -> bool:
    kinds = torch.Tensor | numbers.Real | np.ndarray
    return isinstance(vector, list | tuple) and all(isinstance(each, kinds) for each in vector)


def _described(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_described, value))}]"
    return repr(value)
