"""Why a run did not happen. A bundle that is itself at fault raises `bundle.BadBundle`."""


class BadInputs(Exception):
    """The caller's fault. `faults` has one message for each thing to mend."""

    def __init__(self, *faults: str) -> None:
        super().__init__(*faults)
        self.faults = faults

    def __str__(self) -> str:
        return "; ".join(self.faults)


class OutOfMemory(BadInputs):
    """The run needs more memory than its limit allows, or than the device has. The device is still sound."""


class DeviceUnavailable(Exception):
    """This machine has no device that can do what was asked."""


class DeviceFailure(Exception):
    """The device or one of its libraries failed. Its state is unknown, so the process should be replaced."""


class Stopped(Exception):
    """`Executable.stop` ended the run. The executable and its device are still sound."""


class TooMuchCode(OutOfMemory):
    """The process cannot load another kernel until some are unloaded."""
