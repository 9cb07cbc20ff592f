"""Warms the fork server, which is the only process to import this module.

A fork has only one thread and shares all that is open. So nothing here may leave a thread or a connection behind, or
touch CUDA. Nothing here depends on the settings either, which each child is sent.
"""

import importlib
import os
import sys
from contextlib import suppress

from hlod_worker import lifetime

_MODULES = (
    "hlod_runtime.devices.emulator",
    "hlod_runtime.devices.host",
    "hlod_worker.child_main",
    "hlod_worker.context_process",
    "hlod_worker.context_server",
    "hlod_worker.handler",
    "pebble",
)

lifetime.become_fork_server()
if "" in sys.path:  # the working directory, which `python -E` leaves there
    sys.path.remove("")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or it starts threads as it loads, which the host device shuns
with suppress(Exception):  # a child meets the same fault, and reports it
    for name in _MODULES:
        importlib.import_module(name)
    importlib.import_module("hlod_compiler").warm_up()
