"""Read and write batches of a stack in a tensor, an array or a .npy file."""

import mmap
import os
from tokenize import TokenError
from typing import Any

import numpy as np
import torch
from torch import Tensor

# A fault may map a whole huge page of the file, so pages are given back in such units.
_RELEASE_BYTES = 1 << 21


class Stack:
    """Blocks along the first dimension. A mapped file's pages are let go as soon as used."""

    def __init__(self, source: Any, name: str, *, writable: bool = False) -> None:
        if isinstance(source, str | os.PathLike):
            source = _open(source, writable)
        if not isinstance(source, Tensor | np.ndarray):
            raise TypeError(
                f"{name} must be a tensor, an array or the path of a .npy file, "
                f"not {type(source).__name__}"
            )
        if not source.ndim:
            raise ValueError(f"{name} needs a first dimension to split; got shape ()")
        self.name = name
        self.shape = tuple(source.shape)
        self.block_bytes = source[:1].nbytes
        self._blocks: Any = source
        self._mapping = None
        if isinstance(source, Tensor):
            self.dtype = source.dtype
            return
        if writable and not source.flags.writeable:
            raise ValueError(f'{name} is read-only; map a file with mode "r+"')
        self._native = source.dtype.newbyteorder("=")
        try:
            self.dtype = torch.from_numpy(np.empty(0, self._native)).dtype
        except TypeError:
            raise TypeError(f"{name} has dtype {source.dtype}, which torch lacks") from None
        self._mapping = _shared_mapping(source)

    def read(self, start: int, stop: int) -> Tensor:
        part = self._blocks[start:stop]
        if isinstance(part, Tensor):
            return part
        batch = np.empty(part.shape, self._native)
        self._copy(batch, part, part)
        return torch.from_numpy(batch)

    def write(self, start: int, batch: Tensor) -> None:
        """Store a batch that is already on the host."""
        part = self._blocks[start : start + len(batch)]
        if isinstance(part, Tensor):
            part.copy_(batch)
        else:
            self._copy(part, batch.numpy(force=True), part)

    def flush(self) -> None:
        if self._mapping is not None:
            self._mapping.flush()

    def _copy(self, target: np.ndarray, source: np.ndarray, own: np.ndarray) -> None:
        """Copy through a small window of the file. `own` is the side that belongs to this stack."""
        reaches = [(n - 1) * step for n, step in zip(own.shape, own.strides, strict=True)]
        if self._mapping is None or not own.size:
            target[...] = source
        elif sum(map(abs, reaches)) > _RELEASE_BYTES // 2:
            axis = int(np.argmax(np.abs(reaches)))
            for halves in zip(
                *(np.array_split(a, 2, axis) for a in (target, source, own)), strict=True
            ):
                self._copy(*halves)
        else:
            target[...] = source
            origin = own.ctypes.data - np.frombuffer(self._mapping, np.uint8).ctypes.data
            first = origin + sum(min(reach, 0) for reach in reaches)
            start = max(0, first // _RELEASE_BYTES - 1) * _RELEASE_BYTES
            # What was written stays in the page cache, on its way to the disk.
            self._mapping.madvise(mmap.MADV_DONTNEED, start, 4 * _RELEASE_BYTES)


def _open(path: str | os.PathLike[str], writable: bool) -> np.ndarray:
    try:
        with open(path, "rb") as file:
            # NumPy would set aside as much memory as the header says that it is long.
            if np.lib.format.read_magic(file) > (1, 0) and any(file.read(4)[2:]):
                raise ValueError("its header claims to be 64 KiB or longer")
        # Reading comes first, since opening a truncated file for writing would pad it with zeros.
        stack = np.lib.format.open_memmap(path, mode="r")
        return np.lib.format.open_memmap(path, mode="r+") if writable else stack
    except (ValueError, OverflowError, SyntaxError, TypeError, TokenError) as error:
        raise ValueError(
            f"{os.fspath(path)} is not a whole .npy file of numbers: {error}"
        ) from None


def _shared_mapping(array: Any) -> mmap.mmap | None:
    """Return the file mapping behind an array, unless dropping its pages would lose changes."""
    shared = False
    while isinstance(array, np.ndarray):
        shared = isinstance(array, np.memmap) and array.mode != "c"
        array = array.base
    return array if shared and isinstance(array, mmap.mmap) else None
