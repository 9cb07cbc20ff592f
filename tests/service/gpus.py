"""Steers the pretend GPU of other processes, through the files that pretend_gpu/sitecustomize.py reads and writes."""

import json
import os
from pathlib import Path


class PretendGpu:
    def __init__(self, folder):
        folder.mkdir()
        self._folder, self._state = folder, {}
        path = os.pathsep.join([str(Path(__file__).with_name("pretend_gpu")), os.environ.get("PYTHONPATH", "")])
        self.environment = {"PYTHONPATH": path, "PRETEND_GPU": str(folder)}
        self.set(memory_bytes=80 * 2**30, count=1, driver="580.65", faults={})

    def set(self, **state):
        """Changes the pretend GPU's state.

        `faults` maps a program of the self-check to `wrong`, `crash`, `hang`, `broken`, `error` or `no library`.
        """
        self._state |= state
        (self._folder / "next").write_text(json.dumps(self._state))
        (self._folder / "next").replace(self._folder / "state")

    def pids(self, event):
        """Returns the process of each event: `opened`, `compiled`, `checked` or, of a run, `interrupted`."""
        log = self._folder / event
        return [int(line) for line in log.read_text().split()] if log.exists() else []
