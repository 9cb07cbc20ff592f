"""Reads the meshes and shardings that Shardy, JAX's partitioner, leaves in a module's `frontend_attributes`."""

import math
import re
from collections.abc import Mapping

from hlod_compiler.hlo.attribute_syntax import unquoted
from hlod_compiler.hlo.meshes import AXIS_NAME, Mesh
from hlod_compiler.hlo.shardings import placement_text
from hlod_ir.diagnostics import Fault, require
from hlod_ir.scanner import STRING

_AXES = rf"\{{(?:{AXIS_NAME}|[^{{}}'\"])*+\}}"
_LIST = rf"\[(?:{AXIS_NAME}|[^\[\]'\"])*+\]"
_MESH = rf"mesh<({_LIST})(?:,\s*device_ids=\[([\d,\s]*+)\])?>"
_NAMED_MESH = re.compile(rf"(?<![\w.$])([\w.$]++) = #sdy\.{_MESH}")
_SHARDING = re.compile(rf"<(?:@([\w.$]++)|{_MESH}), ({_LIST})((?:, \w++=\w*+{_AXES})*+)>")
_UNREDUCED = re.compile(rf"unreduced=(\w*+)({_AXES})")


def read_meshes(attributes: str) -> dict[str, Mesh]:
    """Returns the meshes of a module by their names. One with no axes stands for any devices, and is left out."""
    text = _attribute(attributes, "xla.sdy.meshes") or attributes
    return {name: _mesh(axes, devices) for name, axes, devices in _NAMED_MESH.findall(text) if axes != "[]"}


def manual_shardings(attributes: str, name: str, meshes: Mapping[str, Mesh]) -> list[str]:
    """Returns the shardings in the attribute `name`, in XLA's spelling, with only the computation's manual axes.

    The others are the partitioner's to choose. hlod leaves an array whole along them.
    """
    text, manual = _attribute(attributes, name), _attribute(attributes, "xla.sdy.manual_axes")
    require(text and manual, f"this call needs {name} and xla.sdy.manual_axes among its frontend_attributes")
    known: dict[str, str] = {}
    for found in (shardings := list(_SHARDING.finditer(text))):
        if found[0] not in known:
            require(not found[1] or found[1] in meshes, f"the module's xla.sdy.meshes has no @{(found[1] or '')[:80]}")
            mesh = meshes[found[1]] if found[1] else _mesh(found[2], found[3])
            try:
                known[found[0]] = _in_xlas_spelling(mesh, manual, found[4], found[5])
            except ValueError as error:
                raise Fault(f"the sharding {found[0][:80]} cannot be read: {error}") from None
    return [known[found[0]] for found in shardings]


def _in_xlas_spelling(mesh: Mesh, manual_axes: str, dimensions: str, rest: str) -> str:
    manual = {axis.name for axis in mesh.axes(manual_axes)}
    unreduced = _UNREDUCED.search(rest)
    if unreduced and unreduced[1] not in ("", "sum"):
        raise ValueError("only a sum can be left unreduced")
    texts = [*re.findall(_AXES, dimensions), unreduced[2] if unreduced else ""]
    axes = [[axis for axis in mesh.axes(text) if axis.name in manual] for text in texts]
    rows = mesh.along([axis for each in axes for axis in each])
    *tiles, summands = (math.prod(axis.size for axis in each) for each in axes)
    return placement_text(tiles, summands, rows)


def _mesh(axes: str, devices: str | None) -> Mesh:
    try:
        return Mesh.read(axes, devices)
    except ValueError as error:
        raise Fault(f"the mesh {axes[:80]} cannot be read: {error}") from None


def _attribute(attributes: str, name: str) -> str:
    found = re.search(rf"{re.escape(name)}=({STRING})", attributes)
    return unquoted(found[1]) if found else ""
