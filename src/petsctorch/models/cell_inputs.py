"""A pointwise function's parameters, with a value for each cell."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from petsctorch.models.arguments import as_torch, real_tensor

Inputs = dict[str, torch.Tensor]


def per_cell(parameters: Mapping[str, Any] | None, cells: tuple[int, ...]) -> Inputs:
    """Return each parameter expanded to `cells` + its own trailing shape, sharing memory."""
    expanded = {}
    for name, values in (parameters or {}).items():
        if name == "t":
            raise ValueError("no parameter may be called 't', which is the time")
        if callable(values):
            raise TypeError(
                f"parameter {name!r} is a function; give its values in the cells, as by "
                f"model.parameters[{name!r}] = function(model.coordinates())"
            )
        tensor = as_torch(values) if hasattr(values, "dtype") else None
        if tensor is None or tensor.is_floating_point() or tensor.is_complex():
            tensor = real_tensor(values, f"parameter {name!r}")
        leading = tuple(tensor.shape[: len(cells)]) if tensor.ndim else (1,) * len(cells)
        if len(leading) < len(cells) or any(
            size not in (1, count) for size, count in zip(leading, cells, strict=True)
        ):
            raise ValueError(
                f"parameter {name!r} has shape {tuple(tensor.shape)}, which does not start with "
                f"the cells' shape {cells}"
            )
        expanded[name] = tensor.expand(*cells, *tensor.shape[len(cells) :])
    return expanded


def uniform_among(inputs: Inputs, cells: tuple[int, ...]) -> list[str]:
    """Name the results of `per_cell` that were given once for all cells."""
    return [
        name
        for name, tensor in inputs.items()
        if all(size == 1 or not step for size, step in zip(cells, tensor.stride(), strict=False))
    ]


def as_columns(inputs: Inputs, y: torch.Tensor) -> torch.Tensor:
    """Copy inputs of shape (cells, ...) side by side into one (cells, columns) tensor like `y`."""
    columns = [
        tensor.reshape(len(y), math.prod(tensor.shape[1:])).to(y.dtype)
        for tensor in inputs.values()
    ]
    return torch.cat([y.new_empty((len(y), 0)), *columns], dim=1).contiguous()


def among(inputs: Inputs, cells: torch.Tensor | slice) -> Inputs:
    return {name: tensor[cells] for name, tensor in inputs.items()}
