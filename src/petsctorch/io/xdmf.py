"""The XML file through which ParaView and VisIt open a checkpoint."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from petsctorch.grid.labels import Axis
from petsctorch.io.checkpoint_header import Header

_NUMBER_TYPES = {"f": "Float", "i": "Int", "u": "UInt"}


def describe_in_xdmf(header: Header, axes: Sequence[Axis], file_name: str) -> bytes:
    """Return the description of each real component; XDMF has no complex numbers."""
    root = Element("Xdmf", Version="2.0")
    grid = SubElement(SubElement(root, "Domain"), "Grid", Name="grid", GridType="Uniform")
    if header.time is not None:
        SubElement(grid, "Time", Value=repr(header.time))
    # Readers disagree on the plane of a 2D mesh, so every mesh is 3D.
    points = _zyx(header.sizes, 1)
    if all(axis.stretched is None for axis in axes):
        SubElement(grid, "Topology", TopologyType="3DCoRectMesh", Dimensions=points)
        geometry = SubElement(grid, "Geometry", GeometryType="ORIGIN_DXDYDZ")
        for text in (_zyx(header.origin, 0), _zyx(header.spacing, 1)):
            _data_item(geometry, "XML", "3", np.dtype(float), text)
    else:
        SubElement(grid, "Topology", TopologyType="3DRectMesh", Dimensions=points)
        geometry = SubElement(grid, "Geometry", GeometryType="VXVYVZ")
        for axis in (*axes, Axis(1), Axis(1))[:3]:
            text = " ".join(map(repr, axis.at(range(axis.size)).tolist()))
            _data_item(geometry, "XML", str(axis.size), np.dtype(float), text)
    for name, field in header.fields.items():
        dtype = np.dtype(field.dtype)
        if dtype.kind not in _NUMBER_TYPES:
            continue
        for component, dataset in zip(field.components, field.datasets(name), strict=True):
            label = name if field.components == ["0"] else f"{name}.{component}"
            attribute = SubElement(
                grid, "Attribute", Name=label, AttributeType="Scalar", Center="Node"
            )
            _data_item(attribute, "HDF", points, dtype, f"{file_name}:{dataset}")
    indent(root)
    return tostring(root, encoding="utf-8", xml_declaration=True) + b"\n"


def _zyx(values: Sequence[float], missing: int) -> str:
    return " ".join(map(repr, [*values, missing, missing][2::-1]))


def _data_item(parent: Element, form: str, dimensions: str, dtype: np.dtype, text: str) -> None:
    kind = {"NumberType": _NUMBER_TYPES[dtype.kind], "Precision": str(dtype.itemsize)}
    SubElement(parent, "DataItem", kind, Format=form, Dimensions=dimensions).text = text
