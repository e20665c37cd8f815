"""Choose the reader or the writer of a frame. All of this runs on rank 0."""

import importlib
from dataclasses import replace
from types import ModuleType

from petsctorch.claw.fileio import ascii, binary, through_pyclaw
from petsctorch.claw.fileio.frame import Frame
from petsctorch.claw.fileio.team import Team

_READABLE = ("ascii", "hdf5", "petsc")
_WRITABLE = (*_READABLE, "vtk")
_SYNONYMS = {"hdf": "hdf5"}


def _module(file_format: str) -> ModuleType:
    # On demand, since h5py alone would cost every rank time and memory.
    return importlib.import_module(f"{__package__}.{file_format}")


def write(team: Team, frame: Frame, file_format: str) -> None:
    """Write a frame. An empty prefix stands for the format's own."""
    file_format = _SYNONYMS.get(file_format, file_format)
    if file_format == "petsc" and frame.options.get("format") == "vtk":  # PetClaw's way to ask.
        file_format = "vtk"
    frame.folder.mkdir(parents=True, exist_ok=True)
    if file_format in _WRITABLE:
        module = _module(file_format)
        module.write(team, replace(frame, prefix=frame.prefix or module.PREFIX))
    else:
        through_pyclaw.write(team, frame, file_format)


def read(team: Team, frame: Frame, file_format: str | None) -> None:
    """Read a frame. A format or prefix that is not given is taken from the files that exist."""
    file_format = file_format and _SYNONYMS.get(file_format, file_format)
    if file_format in binary.SCALARS:
        frame, _ = _find(frame, ["ascii"])
        ascii.read(team, frame, file_format)
        return
    if file_format and file_format not in _READABLE:
        raise ValueError(
            f"frames in the format {file_format!r} cannot be read; "
            f"restart from one of {', '.join(_READABLE)} or binary"
        )
    frame, file_format = _find(frame, [file_format] if file_format else list(_READABLE))
    _module(file_format).read(team, frame)


def _find(frame: Frame, file_formats: list[str]) -> tuple[Frame, str]:
    tried = []
    for file_format in file_formats:
        module = _module(file_format)
        # PyClaw writes every format under its own prefix, yet reads all of them under "fort".
        defaults = dict.fromkeys([frame.prefix or module.PREFIX, module.PREFIX, ascii.PREFIX])
        for prefix in defaults if frame.prefix in ("", ascii.PREFIX) else [frame.prefix]:
            named = replace(frame, prefix=prefix)
            if (marker := named.path(module.MARKER)).exists():
                return named, file_format
            tried.append(marker.name)
    raise FileNotFoundError(
        f"there is no frame {frame.number} in {frame.folder}: looked for {', '.join(tried)}"
    )
