"""The machines that hlod compiles for, one record each. Costs, schedules and the estimate read these and nothing else.

The API and the compiler both need the table, and neither may import the other, so it is a package of its own.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

HOST = "host"
DEFAULT_GPU = "sm_90"  # for a caller who needs a GPU's code and names no GPU


class Rates(NamedTuple):
    """A target's speeds in operations a second, where a multiplication and an addition are two."""

    half: float  # matrix products of f16 or bf16
    tf32: float
    byte: float  # matrix products of s8, and of f8 where the card has it
    f32: float  # without tensor cores
    f64: float


@dataclass(frozen=True)
class Target:
    name: str
    product: str  # the card that the figures are those of
    capability: int  # CUDA's compute capability, without its point; 0 for the host
    multiprocessors: int
    threads: int  # that one multiprocessor holds at once
    shared_bytes: int  # that one block can have, if it asks for more than the usual 48 KiB
    cache_bytes: int  # of the last level
    bandwidth: float  # bytes a second
    rates: Rates
    matrix_shapes: tuple[tuple[int, int, int], ...] = ((16, 8, 8), (16, 8, 16))  # m, n and k of `mma.sync` on halves
    features: frozenset[str] = frozenset()
    launch_seconds: float = 2.5e-6  # what a step costs before it moves a byte
    vector_bytes: int = 16  # the widest load of one thread, and the alignment that cuBLAS's fast kernels need
    registers: int = 1 << 16  # of one multiprocessor

    @property
    def is_host(self) -> bool:
        return not self.capability

    @property
    def architecture(self) -> str:
        """Gives the target's name for LLVM and ptxas."""
        return f"sm_{self.capability}"

    @property
    def portable_shared_bytes(self) -> int:
        """Says how much shared memory a block can have on every card that runs this target's executables.

        A later card may have less, so a default config keeps within this. A tuned one is for the card at hand.
        """
        later = [card.shared_bytes for card in gpu_targets() if card.capability > self.capability]
        return min([self.shared_bytes, *later])

    @property
    def launch_bytes(self) -> int:
        """Says about how many bytes memory moves in the time of a launch. Smaller work is worth merging."""
        return _power_of_two_below(self.bandwidth * self.launch_seconds)

    @property
    def resident_threads(self) -> int:
        """Says how many threads it takes to fill the machine, rounded down to a power of two."""
        return _power_of_two_below(self.multiprocessors * self.threads)

    @property
    def enough_blocks(self) -> int:
        """Says how many blocks give each multiprocessor one or two, as a power of two."""
        return _power_of_two_below(2 * self.multiprocessors)


def _power_of_two_below(number: float) -> int:
    return 1 << int(number).bit_length() - 1


_KIB, _MIB = 1 << 10, 1 << 20
_F8 = frozenset(("f8",))


def _card(capability: int, product: str, sizes: tuple[int, int, int, int], bandwidth: float, *rates: float) -> Target:
    """Makes a GPU's record from a row of the table.

    `sizes` are the multiprocessors, their threads, shared KiB and cache MiB. Then come TB/s and TFLOP/s.
    """
    multiprocessors, threads, shared, cache = sizes
    fields = multiprocessors, threads, shared * _KIB, cache * _MIB, bandwidth * 1e12, Rates(*(r * 1e12 for r in rates))
    card = Target(f"sm_{capability}", product, capability, *fields)
    return replace(card, features=_F8) if capability >= 89 else card


# Bandwidths and rates are what programs reach. The H100's were measured, at 90% and 80% of its data sheet's. The other
# cards' are those shares of their own data sheets.
# fmt: off
TARGETS = {target.name: target for target in (
    #                        SMs  threads KiB  MiB   TB/s  half  tf32  byte  f32  f64
    _card(80,  "A100 80 GB", (108, 2048,  163,  40), 1.83,  250,  125,  500,  16,  16),
    _card(86,  "A10",        ( 72, 1536,   99,   6), 0.54,  100,   50,  200,  25,  0.4),
    _card(89,  "L4",         ( 58, 1536,   99,  48), 0.27,   97,   48,  194,  24,  0.4),
    _card(90,  "H100 SXM",   (132, 2048,  227,  50), 3.0,   800,  400, 1600,  54,  54),
    _card(100, "B200",       (148, 2048,  227, 126), 7.0,  1800,  900, 3600,  60,  30),
    _card(103, "B300",       (148, 2048,  227, 126), 7.0,  1800,  900, 3600,  60,  1),
    _card(120, "RTX 5090",   (170, 1536,   99,  96), 1.61,  168,   84,  335,  84,  1.3),
    _card(121, "GB10",       ( 48, 1536,   99,  24), 0.25,  100,   50,  200,  24,  0.4),
    # A few cores of a server. One id serves many CPUs, so these are not the figures of the machine at hand.
    Target(HOST, "CPU", 0, 4, 1, 32 * _KIB, 32 * _MIB, 20e9, Rates(60e9, 100e9, 20e9, 100e9, 50e9), (),
           launch_seconds=1e-7, vector_bytes=32),
)}
# fmt: on


def gpu_targets() -> list[Target]:
    """Returns the GPU targets, oldest first."""
    return sorted((target for target in TARGETS.values() if not target.is_host), key=lambda target: target.capability)


class UnsupportedCpu(Exception):
    """This machine's CPU is not one that the target `host` has code for."""
