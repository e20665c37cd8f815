"""What a checkpoint says about itself, as JSON in an attribute of the file."""

import dataclasses
import json
import math
from dataclasses import dataclass
from typing import Any, Self

import h5py
import numpy as np

from petsctorch.runtime.partition import grid_sizes, periodic_axes, whole_number

_FORMAT = b"petsctorch checkpoint"
_VERSION = 1
_MOST_BYTES = 1 << 20
# Wider ghosts than this, and than the grid, are taken for a false claim on memory.
_ANY_GRIDS_GHOST = 64


@dataclass
class StoredField:
    """A Field apart from its values; each component is a dataset."""

    components: list[str]
    dtype: str
    ghost: int
    stencil: str

    def datasets(self, name: str) -> list[str]:
        return [f"/fields/{name}/{component}" for component in self.components]


@dataclass
class Header:
    """Lists with an entry for each axis are in (x, y, z) order."""

    sizes: list[int]
    periodic: list[bool]
    origin: list[float]
    spacing: list[float]
    time: float | None
    metadata: dict[str, Any]
    fields: dict[str, StoredField]

    def __post_init__(self) -> None:
        dim = len(grid_sizes(self.sizes))
        periodic_axes(self.periodic, dim)
        for name in ("origin", "spacing"):
            values = getattr(self, name)
            if len(values) != dim or not all(map(math.isfinite, values)):
                raise ValueError(f"{name} must have {dim} finite entries, not {values}")
        if self.time is not None and not math.isfinite(self.time):
            raise ValueError(f"time must be finite, not {self.time}")
        if not isinstance(self.metadata, dict):
            raise TypeError(f"metadata must be a dictionary, not {self.metadata!r:.40}")
        if not self.fields:
            raise ValueError("a checkpoint needs at least one field")
        for name, field in self.fields.items():
            if not (isinstance(field.components, list) and field.components):
                raise ValueError(f"field {name!r} has the components {field.components!r:.40}")
            for text in (name, *field.components):
                _require_plain_name(text)
            if len(set(field.components)) != len(field.components):
                raise ValueError(f"the components of {name!r} repeat a name: {field.components}")
            if np.dtype(field.dtype).kind not in "biufc":
                raise ValueError(f"field {name!r} holds {field.dtype}, which is not a number")
            if whole_number("ghost", field.ghost, 0) > max(*self.sizes, _ANY_GRIDS_GHOST):
                raise ValueError(f"ghost width {field.ghost} is too wide for sizes {self.sizes}")

    def encoded(self) -> bytes:
        try:
            text = json.dumps(dataclasses.asdict(self), default=_plain).encode()
        except TypeError as error:
            raise TypeError(f"metadata must be made of JSON's types: {error}") from None
        if len(text) > _MOST_BYTES:
            raise ValueError(f"metadata takes {len(text):,} bytes; the limit is {_MOST_BYTES:,}")
        return text

    @classmethod
    def read(cls, file: h5py.File) -> Self:
        # A tool that copies a file may store its text as another kind of string.
        if not any(
            np.array_equal(file.attrs.get("format"), f) for f in (_FORMAT, _FORMAT.decode())
        ):
            raise ValueError(f"{file.filename} is an HDF5 file, but not a petsctorch checkpoint")
        if not np.array_equal(version := file.attrs.get("version"), _VERSION):
            raise ValueError(
                f"{file.filename} has checkpoint format {version}, but this release of petsctorch "
                f"reads only format {_VERSION}"
            )
        try:
            found = json.loads(file.attrs["header"])
            fields = {name: StoredField(**field) for name, field in found.pop("fields").items()}
            return cls(**found, fields=fields)
        except (AttributeError, OverflowError, TypeError, ValueError) as error:
            raise ValueError(f"{file.filename} has a damaged header: {error}") from None


def write_header(file: h5py.File, encoded: bytes) -> None:
    # HDF5's own checksums cover strings of fixed length, but not those of variable length.
    file.attrs.update(format=np.bytes_(_FORMAT), version=_VERSION, header=np.bytes_(encoded))


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def _require_plain_name(name: Any) -> None:
    # HDF5 splits a path at "/", and XDMF splits the file from the path at ":".
    if not (
        isinstance(name, str)
        and name.isprintable()
        and name == name.strip()
        and name not in ("", ".")
        and not set(name) & set("/:")
    ):
        raise ValueError(
            f"{name!r} cannot name a field or component: use printable text with no '/', "
            "no ':' and no space at either end"
        )
