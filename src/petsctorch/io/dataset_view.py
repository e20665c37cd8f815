"""Second names and coordinates at the root of a checkpoint, which netCDF readers take as a dataset.

They cost no second copy of the values, and loading never reads them.
"""

from collections import Counter
from collections.abc import Sequence

import h5py
import numpy as np

from petsctorch.grid.labels import Axis, axis_names, unused_name
from petsctorch.io.checkpoint_header import Header

_GROUPS = ("fields", "stretched")


def add_dataset_view(file: h5py.File, header: Header, axes: Sequence[Axis]) -> None:
    variables = _variables(header)
    scales = []
    for name, axis in zip(axis_names(len(axes), variables), axes, strict=True):
        scale = file.create_dataset(name, (axis.size,), np.float64)
        for start, points in axis.pieces():
            scale[start : start + len(points)] = points
        scale.make_scale(name)
        scales.append(scale)
    time = unused_name("time", variables)
    if header.time is not None:
        file[time] = header.time
    for name, path in variables.items():
        file[name] = dataset = file[path]
        for dimension, scale in zip(dataset.dims, scales[::-1], strict=True):
            dimension.attach_scale(scale)
        if header.time is not None:
            dataset.attrs["coordinates"] = np.bytes_(time)


def _variables(header: Header) -> dict[str, str]:
    """Return the datasets by the shortest names that tell them apart."""
    found = [
        (name, component, path, field.components == ["0"])
        for name, field in header.fields.items()
        for component, path in zip(field.components, field.datasets(name), strict=True)
        # netCDF has no complex, Boolean or half-precision numbers.
        if np.dtype(field.dtype).kind in "iu" or field.dtype in ("float32", "float64")
    ]
    uses = Counter(name if is_bare else component for name, component, _, is_bare in found)
    variables: dict[str, str] = {}
    for name, component, path, is_bare in found:
        is_clear = uses[component] == 1 and not component.isdigit()
        label = name if is_bare else component if is_clear else f"{name}.{component}"
        variables[unused_name(label, (*_GROUPS, *variables))] = path
    return variables
