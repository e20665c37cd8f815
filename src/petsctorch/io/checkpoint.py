"""Save Fields, and load them bit for bit on any number of ranks."""

import errno
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike

from petsctorch.grid.field import Field
from petsctorch.grid.grid import Grid
from petsctorch.grid.labels import Labels
from petsctorch.io.checkpoint_axes import checked_axes, read_axes, write_stretched
from petsctorch.io.checkpoint_header import Header, StoredField, write_header
from petsctorch.io.dataset_view import add_dataset_view
from petsctorch.io.hdf5 import StrPath, holds_values, read_part, reading_hdf5, write_hdf5
from petsctorch.io.parts import Part, boxes_between
from petsctorch.io.suffixes import require_no_other_format
from petsctorch.io.xdmf import describe_in_xdmf
from petsctorch.runtime.atomic import naming_output, replacing, require_writable
from petsctorch.runtime.together import failing_together, mpi_comm, require_same


@dataclass(frozen=True)
class Checkpoint:
    """What `load_checkpoint` found; the attributes are `save_checkpoint`'s arguments."""

    fields: dict[str, Field]
    time: float | None
    metadata: dict[str, Any]
    components: dict[str, list[str]]
    origin: tuple[float, ...]
    spacing: tuple[float, ...]
    coordinates: tuple[np.ndarray | None, ...] = ()


def save_checkpoint(
    path: StrPath,
    fields: Mapping[str, Field],
    *,
    time: float | None = None,
    metadata: Mapping[str, Any] | None = None,
    components: Mapping[str, Sequence[str]] | None = None,
    origin: Sequence[float] | None = None,
    spacing: Sequence[float] | None = None,
    coordinates: Sequence[ArrayLike | None] | None = None,
) -> None:
    """Replace `path` atomically by an HDF5 file, and put an `.xdmf` file beside it. Collective.

    Args:
        path: The same file on all ranks.
        fields: Fields of one grid, by name. Ghosts are not saved.
        time: The simulated time.
        metadata: Anything else that JSON can hold, up to 1 MiB. Rank 0's is saved.
        components: For any of the fields, a name for each of its `dof` components.
        origin: The first point's (x, y, z).
        spacing: The distance between points along each axis.
        coordinates: For each axis, all of its points if it is stretched, or else None.
    """
    grid = _common_grid(fields)
    comm = grid.comm
    with failing_together(comm):
        header = Header(
            sizes=list(grid.sizes),
            periodic=list(grid.periodic),
            origin=_per_axis("origin", origin, [0.0] * grid.dim),
            spacing=_per_axis("spacing", spacing, [1.0] * grid.dim),
            time=None if time is None else float(time),
            metadata=dict(metadata or {}),
            fields=_stored_fields(fields, components or {}),
        )
        encoded, axes = header.encoded(), checked_axes(header, coordinates)
        parts = _parts(header, {name: field.to_host() for name, field in fields.items()})
        if comm.rank == 0:
            require_checkpoint_path(path)
    stamp = str(header.time)  # As text, since a NaN would differ from itself.
    require_same(comm, "save_checkpoint", path=os.fspath(path), fields=header.fields, time=stamp)
    checksums = _add_up(comm, {name: part.checksum() for name, part in parts.items()})

    def describe(file: h5py.File) -> None:
        write_header(file, encoded)
        write_stretched(file, axes)
        add_dataset_view(file, header, axes)
        for name, checksum in checksums.items():
            file[name].attrs["checksum"] = np.uint64(checksum)

    def verify(written: Path) -> None:
        try:
            read_header(written, comm)
            _verified_checksums(written, comm, parts)
        except (OSError, ValueError) as error:
            raise OSError(errno.EIO, f"what was written does not read back: {error}") from None

    write_hdf5(path, comm, parts, describe, verify)
    with failing_together(comm):
        if comm.rank == 0:
            with naming_output(_xdmf_path(path)), replacing(_xdmf_path(path)) as partial:
                partial.write_bytes(describe_in_xdmf(header, axes, Path(path).name))


def require_checkpoint_path(path: StrPath) -> None:
    """Raise unless a checkpoint and its XDMF file can be written to `path`. Not collective."""
    if Path(path).suffix == ".xdmf":
        raise ValueError(f"{path} is the name of the XDMF file; name the checkpoint *.h5")
    require_no_other_format(path)
    require_writable(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise OSError(f"cannot write {path}: HDF5 needs a regular file, not a device or pipe")
    require_writable(_xdmf_path(path))


def _xdmf_path(path: StrPath) -> Path:
    # The numbers in run.0001 and run.0002 are no extension: each needs a file of its own.
    is_hdf5 = Path(path).suffix.lower() in (".h5", ".hdf5", ".hdf")
    return Path(path).with_suffix(".xdmf") if is_hdf5 else Path(f"{os.fspath(path)}.xdmf")


def load_checkpoint(
    path: StrPath, fields: Mapping[str, Field] | None = None, *, comm: Any = None
) -> Checkpoint:
    """Read a checkpoint into some `fields`, or into new ones on `comm`. Collective.

    The values are checked before any of `fields` changes. Ghosts are left for an exchange.
    """
    comm = mpi_comm(comm) if fields is None else _common_grid(fields).comm
    require_same(comm, "load_checkpoint", path=os.fspath(path), fields=fields and list(fields))
    header = read_header(path, comm)
    with reading_hdf5(path, comm) as file:
        axes = read_axes(file, header)
    if fields is None:
        fields = _new_fields(path, header, comm)
        for name, field in fields.items():
            field._labels = Labels(tuple(header.fields[name].components), axes)
    with failing_together(comm):
        _require_fit(path, header, fields)
        on_host = {name: field.to_host() for name, field in fields.items()}
        parts = _parts(header, on_host)
    checksums = _verified_checksums(path, comm, parts)
    with reading_hdf5(path, comm) as file:
        _require_checksums(file, checksums)  # Another job may have replaced it since.
        for name, part in parts.items():
            read_part(file[name], part)
    for name, field in fields.items():
        field.array = on_host[name].array
    return Checkpoint(
        fields=dict(fields),
        time=header.time,
        metadata=header.metadata,
        components={name: field.components for name, field in header.fields.items()},
        origin=tuple(header.origin),
        spacing=tuple(header.spacing),
        coordinates=tuple(axis.stretched for axis in axes),
    )


def read_header(path: StrPath, comm: MPI.Intracomm) -> Header:
    """Return all that a checkpoint holds except the values. Collective."""
    with reading_hdf5(path, comm) as file:
        header = Header.read(file)
        # Checked before a field is made, so that a false header cannot claim all memory.
        for name, field in header.fields.items():
            for dataset in (file[name] for name in field.datasets(name)):
                if not (
                    holds_values(dataset, tuple(header.sizes[::-1]))
                    and dataset.dtype.name == field.dtype
                    and isinstance(dataset.attrs.get("checksum"), np.integer)
                ):
                    raise ValueError(f"{path} is damaged: {dataset.name} does not match its header")
    return header


def _new_fields(path: StrPath, header: Header, comm: MPI.Intracomm) -> dict[str, Field]:
    try:
        grid = Grid(header.sizes, periodic=header.periodic, comm=comm)
        return {
            name: grid.field(len(f.components), f.ghost, stencil=f.stencil, dtype=f.dtype)
            for name, f in header.fields.items()
        }
    except ValueError as error:
        error.args = (f"cannot make the fields of {path}: {error}",)
        raise


def _common_grid(fields: Mapping[str, Field]) -> Grid:
    if not isinstance(fields, Mapping) or not all(isinstance(f, Field) for f in fields.values()):
        raise TypeError(f"fields must map names to Fields, as {{'q': q}} does, not be {fields!r}")
    grids = {field.grid for field in fields.values()}
    if len(grids) != 1:
        raise ValueError(f"a checkpoint holds fields of one grid, but these lie on {len(grids)}")
    return grids.pop()


def _per_axis(name: str, given: Sequence[float] | None, default: list[float]) -> list[float]:
    try:
        return default if given is None else list(map(float, given))
    except (TypeError, ValueError):
        raise TypeError(f"{name} must list a number for each axis, not be {given!r}") from None


def _stored_fields(
    fields: Mapping[str, Field], components: Mapping[str, Sequence[str]]
) -> dict[str, StoredField]:
    for name, given in components.items():
        if name not in fields or len(given) != fields[name].dof:
            raise ValueError(
                f"components has {len(given)} names for {name!r}: no such field has that dof"
            )
    return {
        name: StoredField(
            list(components.get(name, map(str, range(f.dof)))), f.dtype.name, f.ghost, f.stencil
        )
        for name, f in fields.items()
    }


def _require_fit(path: StrPath, header: Header, fields: Mapping[str, Field]) -> None:
    for name, field in fields.items():
        if name not in header.fields:
            raise ValueError(f"{path} has no field {name!r}, only {list(header.fields)}")
        stored = header.fields[name]
        for what, in_file, here in (
            ("sizes", tuple(header.sizes), field.grid.sizes),
            ("dof", len(stored.components), field.dof),
            ("dtype", stored.dtype, field.dtype.name),
        ):
            if in_file != here:
                raise ValueError(f"{name!r} has {what} {in_file} in {path}, but {here} here")


def _parts(header: Header, fields: Mapping[str, Field]) -> dict[str, Part]:
    return {
        dataset: Part(
            field.grid.sizes[::-1],
            tuple(side.start for side in field.grid.slices),
            field.array[..., component],
        )
        for name, field in fields.items()
        for component, dataset in enumerate(header.fields[name].datasets(name))
    }


def _verified_checksums(path: StrPath, comm: MPI.Intracomm, names: Iterable[str]) -> dict[str, int]:
    """Return the checksums of some datasets' values, or raise unless they are as stored."""
    with reading_hdf5(path, comm) as file:
        shares = {name: _share_of_checksum(file[name], comm) for name in names}
    found = _add_up(comm, shares)
    with reading_hdf5(path, comm) as file:
        _require_checksums(file, found)
    return found


def _require_checksums(file: h5py.File, found: Mapping[str, int]) -> None:
    for name, checksum in found.items():
        if checksum != int(file[name].attrs["checksum"]):
            raise ValueError(f"{file.filename} is damaged: {name} does not match its checksum")


def _share_of_checksum(dataset: h5py.Dataset, comm: MPI.Intracomm) -> int:
    """Sum over this rank's share, which is one stretch of the file whatever the partition."""
    shape, total = dataset.shape, 0
    start, stop = (math.prod(shape) * rank // comm.size for rank in (comm.rank, comm.rank + 1))
    for low, high in boxes_between(shape, start, stop):
        unread = np.broadcast_to(np.zeros((), dataset.dtype), np.subtract(high, low))
        for piece in Part(shape, low, unread).pieces():
            total += piece._replace(values=dataset[piece.slices]).checksum()
    return total


def _add_up(comm: MPI.Intracomm, checksums: dict[str, int]) -> dict[str, int]:
    # Python's integers: some MPI libraries saturate, where these sums must wrap around.
    totals = comm.allreduce(np.array(list(checksums.values()), dtype=object))
    return {name: total % 2**64 for name, total in zip(checksums, totals, strict=True)}
