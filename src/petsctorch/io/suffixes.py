"""What the ending of a file's name promises about its content."""

import os
from pathlib import Path

_SERIES = ".nc"
_OTHER_FORMATS = {
    "VTK": ".vtk .vti .vtr .vts .vtu .vtp .vtm .pvd .pvti .pvtr .pvts .pvtu .vtkhdf",
    "netCDF": ".nc .nc4 .cdf .netcdf",
    "XDMF": ".xmf .xmf2 .xmf3 .xdmf2 .xdmf3",
    "NumPy": ".npy .npz",
    "MATLAB": ".mat .m",
    "a pickle": ".pkl .pickle .pt .pth",
    "text": ".txt .csv .tsv .json .xml .yaml .yml .toml .html .mtx .py",
    "a table": ".xls .xlsx .parquet .feather",
    "a picture or a film": ".png .jpg .jpeg .gif .tif .tiff .bmp .webp .pdf .svg .eps .mp4 .avi",
    "an archive": ".zip .gz .bz2 .xz .zst .tar",
    "another format": ".zarr .bp .exo .cgns .silo .fits .plt .msh .safetensors",
}


def is_series_name(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() == _SERIES


def require_no_other_format(path: str | os.PathLike[str]) -> None:
    """Raise if `path` is named as something other than the HDF5 file that a checkpoint is."""
    suffix = Path(path).suffix.lower()
    for kind, suffixes in _OTHER_FORMATS.items():
        if suffix in suffixes.split():
            raise ValueError(
                f"{path} is named as {kind}, but a checkpoint is HDF5: name it *.h5. xarray opens "
                "that, and ParaView the .xdmf beside it; a time series, *.nc, is a solve's output"
            )
