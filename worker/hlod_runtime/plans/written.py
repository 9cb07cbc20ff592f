"""Plans as the attributes of a program's convolution, gemm and attention ops."""

from hlod_ir.core import Op
from hlod_runtime.bundle import Manifest
from hlod_runtime.devices.attention import OWN_KERNEL
from hlod_runtime.devices.base import Device
from hlod_runtime.devices.engines import Engine
from hlod_runtime.devices.gemm import UNTUNED
from hlod_runtime.plans.tunable import plan_device
from hlod_runtime.problems import ATTENTION_OP, CONVOLUTION_OPS


def write_engine(op: Op, engine: Engine, device: Device) -> None:
    """Writes a plan into the op, with the device on which it holds. For a convolution, the manifest names that."""
    knobs = sorted(engine.knobs)
    op.attrs |= {"engine": engine.id, "knob_ids": knobs, "knob_values": [engine.knobs[knob] for knob in knobs]}
    if op.name not in CONVOLUTION_OPS:
        op.attrs["plan_device"] = _plan_device(op, device)


def written_engine(op: Op, manifest: Manifest, device: Device) -> Engine | None:
    """Returns the engine that the op names, if it was chosen on this kind of device.

    A GEMM or an attention that tuning left without a plan keeps its default, whatever the store comes to hold.
    """
    attrs, was_tuned_here = op.attrs, manifest.plan_device == device.plan_device
    default = None if op.name in CONVOLUTION_OPS else OWN_KERNEL if op.name == ATTENTION_OP else UNTUNED
    if attrs.get("engine", -1) < 0:
        return default if was_tuned_here else None
    holds = attrs.get("plan_device") == _plan_device(op, device) if default else was_tuned_here
    knobs = zip(attrs.get("knob_ids", ()), attrs.get("knob_values", ()), strict=False)
    return Engine(attrs["engine"], dict(knobs)) if holds else None


def _plan_device(op: Op, device: Device) -> str:
    return plan_device(device, {"kind": "attention" if op.name == ATTENTION_OP else "gemm"})
