"""Loads bundles and runs them. docs/runtime.md is the manual."""

from hlod_runtime.arrays import DeviceArray, DeviceMemory
from hlod_runtime.autotune import tune_bundle
from hlod_runtime.bundle import BadBundle, Bundle
from hlod_runtime.device_group import DeviceGroup, KeptArray, ShardedArray
from hlod_runtime.devices import gpu_count, open_device
from hlod_runtime.devices.base import Device
from hlod_runtime.errors import BadInputs, DeviceFailure, DeviceUnavailable, OutOfMemory, Stopped
from hlod_runtime.executable import Executable, RunResult
from hlod_runtime.plans.cache import PlanStore
from hlod_runtime.resident import ResidentExecutable, StepResult
from hlod_runtime.resident_group import GroupExecutable
from hlod_runtime.tensors import random_inputs

__all__ = [
    "BadBundle",
    "BadInputs",
    "Bundle",
    "Device",
    "DeviceArray",
    "DeviceFailure",
    "DeviceGroup",
    "DeviceMemory",
    "DeviceUnavailable",
    "Executable",
    "GroupExecutable",
    "KeptArray",
    "OutOfMemory",
    "PlanStore",
    "ResidentExecutable",
    "RunResult",
    "ShardedArray",
    "StepResult",
    "Stopped",
    "gpu_count",
    "open_device",
    "random_inputs",
    "tune_bundle",
]
