"""A Field at many times, in one netCDF file that is whole at every moment.

A frame is a record of a classic netCDF file, and readers take as many as one number in the header
says. That number rises only when the frame is on the disk, and falls before one is written over.
"""

import bisect
import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from mpi4py import MPI

from petsctorch.grid.field import Field
from petsctorch.grid.labels import Labels, axis_names, unused_name
from petsctorch.io.netcdf import COUNT_PLACE, DOUBLE, Header, HeaderReader, Variable
from petsctorch.io.parts import Part
from petsctorch.io.shared_file import write_arrays
from petsctorch.io.suffixes import is_series_name
from petsctorch.runtime.atomic import naming_output, replacing, require_writable
from petsctorch.runtime.together import failing_together, lowest_rank

StrPath = str | os.PathLike[str]

_FORMAT, _VERSION = "petsctorch series", 1
# Coordinates that differ by less than this share of their size differ by rounding.
_SAME_PLACE = 1e-12


@dataclasses.dataclass(frozen=True)
class Stored:
    """What a series holds, apart from its values."""

    header: Header
    times: list[float]

    @property
    def names(self) -> list[str]:
        return self.header.in_records()[1:]

    @property
    def sizes(self) -> tuple[int, ...]:
        """In (x, y, z) order."""
        dimensions = self.header.variables[self.names[0]].dimensions
        return tuple(self.header.sizes[name] for name in dimensions[:0:-1])


class Series:
    """Adds frames to `path` for a run that is at `time` and holds `field`. All is collective.

    Frames up to `time` stay. Later ones, of a run that this one repeats, go at the first write.
    """

    def __init__(self, path: StrPath, labels: Labels, field: Field, time: float) -> None:
        self._name, self._labels, self._comm = path, labels, field.grid.comm
        self._path = Path(path).absolute()  # The program may change its folder during the solve.
        stored = None
        with failing_together(self._comm):
            if self._comm.rank == 0:
                stored = self._found()
        stored = self._comm.bcast(stored)
        self._header: Header | None = stored.header if stored else None
        self._times: list[float] = stored.times if stored else []
        self._kept = bisect.bisect_right(self._times, time)
        self._has_start = time in self._times and self._holds(field, self._kept - 1)
        if time in self._times and not self._has_start and self._kept < len(self._times):
            self._kept -= 1  # The run that is repeated began from other values.

    def write(self, field: Field, time: float) -> None:
        """Make `field` the last frame."""
        if self._has_start and self._times[self._kept - 1] == time:
            return
        self._kept, self._has_start = min(self._kept, bisect.bisect_left(self._times, time)), False
        self.drop_repeated()
        header, frame = self._header, self._kept
        assert header is not None
        with self._editing() as file:
            if file:
                file.seek(header.place(header.in_records()[0], frame))
                file.write(np.array(time, DOUBLE).tobytes())
        parts = _parts(field.to_host(), self._labels.names)
        arrays = [(header.place(name, frame), part) for name, part in parts.items()]
        try:
            write_arrays(self._path, self._comm, arrays, big_endian=True)
        except OSError:  # All ranks are here.
            with failing_together(self._comm), naming_output(self._name):
                raise
        self._set_times([*self._times, time])

    def drop_repeated(self) -> None:
        """Take out the frames that this run replaces, and make the file if there is none."""
        if self._header is None or (self._times and not self._kept):
            # A new file, so that a program that has the old one open goes on seeing the old run.
            self._header, self._times = _new_header(self._labels), []
            with failing_together(self._comm), naming_output(self._name):
                if self._comm.rank == 0:
                    with replacing(self._path) as partial, open(partial, "wb") as file:
                        _write_start(file, self._header, self._labels)
        elif self._kept < len(self._times):
            self._set_times(self._times[: self._kept])

    def _set_times(self, times: list[float]) -> None:
        assert self._header is not None
        header = dataclasses.replace(self._header, records=len(times))
        with self._editing() as file:
            if file:
                os.pwrite(file.fileno(), header.count(header.records), COUNT_PLACE)
                os.fsync(file.fileno())
                file.truncate(header.file_size())
        self._header, self._times, self._kept = header, times, len(times)

    @contextmanager
    def _editing(self) -> Iterator[BinaryIO | None]:
        """Yield the file on rank 0, unless another program has changed it."""
        with failing_together(self._comm), naming_output(self._name):
            if self._comm.rank:
                yield None
                return
            with open(self._path, "r+b") as file:
                if _read_header(self._name, file) != self._header:
                    raise OSError(f"another program has changed {self._name} during this solve")
                yield file

    def _found(self) -> Stored | None:
        require_series_path(self._name)
        if unfit := [name for name in self._labels.names if not _fits_netcdf(name)]:
            raise ValueError(
                f"netCDF cannot name a variable {unfit[0]!r}: use printable text with no '/' and "
                "no space at either end"
            )
        if not self._path.exists() or not self._path.stat().st_size:
            return None
        cure = "remove it, or give this run's output another name"
        try:
            with naming_output(self._name), open(self._path, "r+b") as file:
                stored = _read(self._name, file)
                _require_fit(self._name, stored, self._labels)
                _require_same_points(self._name, file, stored.header, self._labels)
        except ValueError as error:
            raise ValueError(f"{error}; {cure}") from None
        return stored

    def _holds(self, field: Field, frame: int) -> bool:
        assert self._header is not None
        with failing_together(self._comm):
            parts = _parts(field.to_host(), self._labels.names)
            pairs = _stored_pieces(self._path, self._header, frame, parts)
            differs = not all(np.array_equal(own, stored) for own, stored in pairs)
        return lowest_rank(self._comm, differs) is None


def require_series_path(path: StrPath) -> None:
    """Raise unless a series can be written to `path`. Not collective."""
    if not is_series_name(path):
        raise ValueError(f"a time series is a netCDF file, so {path} must end in .nc")
    require_writable(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise OSError(f"cannot write {path}: netCDF needs a regular file, not a device or pipe")


def is_series(path: StrPath, comm: MPI.Intracomm) -> bool:
    """Go by the content, since the first release let a checkpoint have any name. Collective."""
    start = b""
    if comm.rank == 0 and os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            start = file.read(3)
    return bool(comm.bcast(start == b"CDF"))


def read_series(path: StrPath, comm: MPI.Intracomm) -> Stored:
    """Return all that a series holds except the values. Collective."""
    stored = None
    with failing_together(comm):
        if comm.rank == 0:
            with open(path, "rb") as file:
                stored = _read(path, file)
    return comm.bcast(stored)


def load_last_frame(path: StrPath, field: Field, labels: Labels) -> float:
    """Fill `field` from the last frame of a series, and return its time. Collective."""
    stored = read_series(path, field.grid.comm)
    with failing_together(field.grid.comm):
        _require_fit(path, stored, labels)
        if not stored.times:
            raise ValueError(f"{path} has no frame yet")
        found = Field(field.grid, field.dof, dtype=np.float64)
        parts = _parts(found, labels.names)
        for own, values in _stored_pieces(path, stored.header, len(stored.times) - 1, parts):
            own[...] = values
    field.array = found.array
    return stored.times[-1]


def _fits_netcdf(name: str) -> bool:
    return bool(name) and name.isprintable() and name == name.strip() and "/" not in name


def _new_header(labels: Labels) -> Header:
    time, dims = unused_name("time", labels.names), axis_names(len(labels.axes), labels.names)
    sizes = {time: 0} | {name: axis.size for name, axis in zip(dims, labels.axes, strict=True)}
    # ParaView finds the time by this attribute. It would take axis X and Y for a globe's.
    variables = {name: Variable((name,)) for name in dims}
    variables[time] = Variable((time,), {"axis": "T"})
    variables |= dict.fromkeys(labels.names, Variable((time, *dims[::-1])))
    return Header(sizes, variables, {"format": _FORMAT, "version": _VERSION}).laid_out()


def _write_start(file: BinaryIO, header: Header, labels: Labels) -> None:
    file.write(header.encoded())
    for name, axis in zip(axis_names(len(labels.axes), labels.names), labels.axes, strict=True):
        file.seek(header.place(name))
        for _, points in axis.pieces():
            file.write(points.astype(DOUBLE).data)


def _read_header(path: StrPath, file: BinaryIO) -> Header:
    try:
        header = HeaderReader(file, os.fstat(file.fileno()).st_size).header()
    except ValueError as error:
        raise ValueError(f"{path} is no petsctorch series: {error}") from None
    if header.attributes.get("format") != _FORMAT:
        raise ValueError(f"{path} is a netCDF file, but no petsctorch series")
    if (version := header.attributes.get("version")) != _VERSION:
        raise ValueError(
            f"{path} has series format {version}, but this release of petsctorch reads only "
            f"format {_VERSION}"
        )
    return header


def _read(path: StrPath, file: BinaryIO) -> Stored:
    header = _read_header(path, file)
    if not _is_laid_out_in_order(header):
        raise ValueError(f"{path} is damaged, or another program has changed its variables")
    if header.file_size() > os.fstat(file.fileno()).st_size:
        raise ValueError(f"{path} is cut short: it lacks part of its {header.records} frames")
    time = header.in_records()[0]
    first, step = header.place(time), header.place(time, 1) - header.place(time)
    raw = (os.pread(file.fileno(), 8, first + step * frame) for frame in range(header.records))
    times = np.frombuffer(b"".join(raw), DOUBLE)
    if not (np.isfinite(times).all() and (times[1:] > times[:-1]).all()):
        raise ValueError(f"{path} is damaged: its times do not rise")
    return Stored(header, times.tolist())


def _is_laid_out_in_order(header: Header) -> bool:
    if len(records := header.in_records()) < 2:
        return False
    time, *names = records
    dims = header.variables[names[0]].dimensions
    shapes = {name: (name,) for name in dims} | dict.fromkeys(names, dims)
    ends = [header.place(name) + header.nbytes(name) for name in records]
    return (
        dims[0] == time
        and shapes.items() <= {n: each.dimensions for n, each in header.variables.items()}.items()
        and ends[:-1] == [header.place(name) for name in names]
        and all(header.place(n) + header.nbytes(n) <= header.place(time) for n in dims[1:])
    )


def _require_fit(path: StrPath, stored: Stored, labels: Labels) -> None:
    sizes = tuple(axis.size for axis in labels.axes)
    if (stored.names, stored.sizes) != (list(labels.names), sizes):
        raise ValueError(
            f"{path} holds {stored.names} on {stored.sizes} points, but this model has "
            f"{list(labels.names)} on {sizes}"
        )


def _require_same_points(path: StrPath, file: BinaryIO, header: Header, labels: Labels) -> None:
    dims = header.variables[labels.names[0]].dimensions[:0:-1]
    for name, axis in zip(dims, labels.axes, strict=True):
        file.seek(header.place(name))
        for _, points in axis.pieces():
            found = np.frombuffer(file.read(points.nbytes), DOUBLE)
            if not np.allclose(found, points, rtol=0, atol=_SAME_PLACE * abs(points).max()):
                raise ValueError(f"{path} has other points along {name} than this model")


def _parts(field: Field, names: tuple[str, ...]) -> dict[str, Part]:
    starts = tuple(side.start for side in field.grid.slices)
    values = field.array.astype(np.float64, copy=False)
    return {n: Part(field.grid.sizes[::-1], starts, values[..., i]) for i, n in enumerate(names)}


def _stored_pieces(
    path: StrPath, header: Header, frame: int, parts: dict[str, Part]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each small piece of this rank's values, beside the same piece of a frame."""
    for name, part in parts.items():
        for piece in part.pieces():  # A map for each, so that no more than a piece is resident.
            stored = np.memmap(path, DOUBLE, "r", header.place(name, frame), part.shape)
            yield piece.values, stored[piece.slices]
