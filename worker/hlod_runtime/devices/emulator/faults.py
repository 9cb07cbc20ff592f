"""What a GPU would refuse, trap on, or silently get wrong."""

import itertools
from collections.abc import Iterator, Sequence

from hlod_runtime.devices.calls import Buffer, Launch
from hlod_runtime.devices.emulator.instrument import Instrumented
from hlod_runtime.devices.emulator.machine import MOST_THREADS, Machine
from hlod_targets import Target

MOST_BLOCKS = 2**31 - 1
MOST_STATIC_SHARED_BYTES = 48 << 10  # on every target
MOST_PARAMETERS = 4096 // 8
WARP = 32

# The codes that the .ll files give.
_OUT_OF_BOUNDS, _MISALIGNED, _DIVERGENT, _RACE, _TRACE_FULL, _IN_FLIGHT, _ABANDONED = range(1, 8)


def launch_faults(code: Instrumented, launch: Launch, target: Target) -> Iterator[str]:
    (blocks, *higher_blocks), (threads, *higher_threads) = launch.grid, launch.block
    if any(size != 1 for size in (*higher_blocks, *higher_threads)):
        yield f"the grid {launch.grid} and the block {launch.block} must have one dimension"
    if not 1 <= blocks <= MOST_BLOCKS:
        yield f"a grid has 1 to {MOST_BLOCKS} blocks, not {blocks}"
    if not 1 <= threads <= MOST_THREADS:
        yield f"a block has 1 to {MOST_THREADS} threads, not {threads}"
    if threads != code.threads:
        yield f"it was compiled for {code.threads} threads a block, not {threads}"
    if code.needs_whole_warps and threads % WARP:
        yield f"its shuffles or matrix instructions need whole warps, and a block has {threads} threads"
    if (static := _static_offsets(code)[-1]) > MOST_STATIC_SHARED_BYTES:
        yield f"a block has at most {MOST_STATIC_SHARED_BYTES} bytes of shared memory in static buffers, not {static}"
    elif not static <= (shared := static + launch.shared_bytes) <= target.shared_bytes:
        yield f"a block of {target.name} has at most {target.shared_bytes} bytes of shared memory, not {shared}"
    if len(code.parameters) > MOST_PARAMETERS:
        yield f"a kernel has at most {MOST_PARAMETERS} arguments, not {len(code.parameters)}"
    buffers = [argument for argument in launch.arguments if isinstance(argument, Buffer)]
    if len(buffers) == len(launch.arguments) == len(code.parameters):
        yield from _argument_faults(code, buffers)
    else:
        yield f"it takes {len(code.parameters)} buffers, and has {len(buffers)} in {len(launch.arguments)} arguments"


def shared_regions(code: Instrumented, launch: Launch) -> list[tuple[int, int]]:
    """Gives the offset and the size of each shared buffer. Dynamic memory comes after all the static buffers."""
    *offsets, end = _static_offsets(code)
    pairs = zip(offsets, code.shared_sizes, strict=True)
    return [(end, launch.shared_bytes) if size is None else (offset, size) for offset, size in pairs]


def _static_offsets(code: Instrumented) -> list[int]:
    return [0, *itertools.accumulate(size + -size % 16 if size else 0 for size in code.shared_sizes)]


def _argument_faults(code: Instrumented, buffers: Sequence[Buffer]) -> Iterator[str]:
    for number, (parameter, buffer) in enumerate(zip(code.parameters, buffers, strict=True)):
        if buffer.size and buffer.address % parameter.align:
            yield f"argument {number} is not aligned to {parameter.align} bytes"
    touched = sorted(
        {region for access in code.accesses.values() for region in access.regions if region < len(buffers)}
    )
    written = {region for access in code.accesses.values() if access.writes for region in access.regions}
    for pair in itertools.combinations(touched, 2):
        if written.intersection(pair) and any(code.parameters[number].noalias for number in pair):
            one, other = (buffers[number] for number in pair)
            if max(one.address, other.address) < min(one.address + one.size, other.address + other.size):
                yield f"arguments {pair[0]} and {pair[1]} overlap and one is written, despite noalias"


def run_fault(code: Instrumented, machine: Machine, sizes: Sequence[int]) -> str:
    """Says why the machine stopped. `sizes` are those of the regions of memory."""
    kind, site, detail = machine["fault"], machine["fault_site"], machine["fault_detail"]
    who = f"thread {machine['thread']} of block {machine['block']}"
    if kind == _DIVERGENT:
        return f"threads diverge: {who} stops at {_stop(code, site)}, and another at {_stop(code, detail)}"
    if kind == _TRACE_FULL:
        return "one block makes too many accesses to count"
    access = code.accesses[site]
    number = access.regions[0] if len(access.regions) == 1 else machine["checked_region"]
    shared = number - len(code.parameters)
    region = f"argument {number}" if shared < 0 else f"shared buffer {shared}"
    what = f"{who} {'writes' if access.writes else 'reads'} {access.bytes} bytes"
    other = f"another thread {'read' if detail else 'wrote'}"
    reasons = {
        _OUT_OF_BOUNDS: f"out of bounds: {what} at offset {detail} of {region}, which has {sizes[number]}",
        _MISALIGNED: f"misaligned: {what} at offset {detail} of {region}, which must be aligned to {access.align}",
        _RACE: f"a race: {what} of {region} that {other}, with no barrier between",
        _IN_FLIGHT: f"a copy is in flight: {what} of {region} before the wait for the copy on line {detail}",
        _ABANDONED: f"a copy is in flight: {who} ends without waiting for it",
    }
    return f"{reasons[kind]} (line {abs(site)}: {code.lines[abs(site) - 1].strip()})"


def _stop(code: Instrumented, site: int) -> str:
    if site >= 0:
        return f"the barrier on line {site}" if site else "the kernel's end"
    name = next((name for name in ("mma", "ldmatrix") if f".{name}." in code.lines[-site - 1]), "shuffle")
    return f"the {name} on line {-site}"
