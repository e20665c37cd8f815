"""Notice a tensor that requires a gradient on the memory of a NumPy array.

`torch.from_numpy` tells the array nothing, but does hold a reference to it or to a view of it. So
only an array whose count of references has changed is looked for among the program's tensors.
"""

import gc
import sys
import time
import weakref
from typing import Any

import numpy as np

# A look at all objects takes tens of milliseconds. So it comes only at each doubling of a Field's
# looks, and within this many seconds and this share of the run. The others see the newest objects.
_FREE_SECONDS, _SHARE_OF_RUN = 0.5, 0.02


class TensorWatch:
    """Remembers the tensors on a Field's two views."""

    _seconds = 0.0

    def __init__(self) -> None:
        self._references: tuple[int, ...] | None = None
        self._tensors: list[weakref.ref[Any]] = []
        self._looks = 0

    def finds_gradient(self, views: tuple[np.ndarray, np.ndarray]) -> bool:
        """Say whether autograd is following a tensor that lies on `views`."""
        torch = sys.modules.get("torch")
        if torch is None or not torch.is_grad_enabled():
            return False
        references = _references(views)
        if self._tensors or references != (self._references or _UNSHARED):
            self._references, self._looks = references, self._looks + 1
            began = time.thread_time()
            has_time = TensorWatch._seconds < _FREE_SECONDS + _SHARE_OF_RUN * began
            is_full = has_time and self._looks.bit_count() == 1
            self._look(gc.get_objects(None if is_full else 0), views[0], torch)
            TensorWatch._seconds += (time.thread_time() - began) * is_full
        return any(getattr(each(), "requires_grad", False) for each in self._tensors)

    def _look(self, objects: list[Any], array: np.ndarray, torch: Any) -> None:
        kinds, start = {torch.Tensor, torch.nn.Parameter}, array.ctypes.data
        objects += (each() for each in self._tensors)
        tensors = {id(each): each for each in objects if type(each) in kinds}.values()
        on_array = (each for each in tensors if 0 <= _address(each) - start < array.nbytes)
        self._tensors = list(map(weakref.ref, on_array))


def _references(views: tuple[np.ndarray, np.ndarray]) -> tuple[int, ...]:
    # A view of a view refers to the array that owns the memory.
    owner = 0 if views[0].base is None else sys.getrefcount(views[0].base)
    return sys.getrefcount(views[0]), sys.getrefcount(views[1]), owner


def _address(tensor: Any) -> int:
    try:
        return tensor.data_ptr()
    except RuntimeError:  # It is sparse, or stands for another under a transform.
        return 0


def _new_views() -> tuple[np.ndarray, np.ndarray]:
    whole = np.zeros(1)
    return whole, whole[:]


_UNSHARED = _references(_new_views())
