"""Plans as the attributes of a program's convolution and gemm ops."""

from hlod_ir.core import Op
from hlod_runtime.bundle import Manifest
from hlod_runtime.devices.base import Device
from hlod_runtime.devices.engines import Engine
from hlod_runtime.devices.gemm import UNTUNED
from hlod_runtime.problems import GEMM_OPS


def write_engine(op: Op, engine: Engine, device: Device) -> None:
    """A gemm op names the device on which its plan holds. For a convolution, the manifest must name it."""
    knobs = sorted(engine.knobs)
    op.attrs |= {"engine": engine.id, "knob_ids": knobs, "knob_values": [engine.knobs[knob] for knob in knobs]}
    if op.name in GEMM_OPS:
        op.attrs["plan_device"] = device.gemms.plan_device


def written_engine(op: Op, manifest: Manifest, device: Device) -> Engine | None:
    """Returns the engine that the op names, if it was chosen on this kind of device.

    A GEMM that tuning left without a plan keeps the untuned call, so a tuned bundle does not change with the store.
    """
    attrs, is_gemm, was_tuned_here = op.attrs, op.name in GEMM_OPS, manifest.plan_device == device.plan_device
    if attrs.get("engine", -1) < 0:
        return UNTUNED if is_gemm and was_tuned_here else None
    holds = attrs.get("plan_device") == device.gemms.plan_device if is_gemm else was_tuned_here
    knobs = zip(attrs.get("knob_ids", ()), attrs.get("knob_values", ()), strict=False)
    return Engine(attrs["engine"], dict(knobs)) if holds else None
