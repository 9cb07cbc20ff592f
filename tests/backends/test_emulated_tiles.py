"""The emulator catches faults that are planted in tiled kernels, and counts their bank conflicts."""

import pytest

from hlod_compiler.kernels import tiles
from hlod_compiler.kernels.indices import ZERO, lane
from hlod_compiler.kernels.numbers import Number, when
from hlod_compiler.kernels.positions import lies_in
from hlod_runtime.errors import DeviceFailure
from tests.backends.tiled import Product, emulate, kernel_of


def steps(text, threads=64, shift=0, source_shift=0):
    """Runs steps such as `copy0 commit wait0 load0`. The digit is one of two tiles, or the groups left pending."""

    def body(thread, source, tile):
        builder, mine, next_threads = thread.builder, thread.number * 8, (thread.number + 1) % threads * 8
        half, zero = Number.of(builder, 1, "bf16"), Number.of(builder, 0, "f32")
        actions = {
            "copy": lambda n: tiles.copy_async(tile, mine + (n * 512 + shift), source, mine + source_shift),
            "commit": lambda _: tiles.commit_copies(builder),
            "wait": lambda n: tiles.wait_for_copies(builder, n),
            "barrier": lambda _: thread.barrier(),
            "any": lambda _: tiles.any_in_block(zero > 0),
            "load": lambda n: tile.load(mine + (n * 512 + 7)),
            "store": lambda n: tile.store(mine + n * 512, half),
            "load_next": lambda n: tile.load(next_threads + n * 512),
            "store_next": lambda n: tile.store(next_threads + n * 512, half),
            "ldmatrix": lambda n: tiles.load_matrices(tile, mine + (n * 512 + shift)),
            "mma": lambda _: tiles.mma([half] * 4, [half] * 2, [zero] * 2),
        }
        for step in text.split():
            step, _, limit = step.partition("<")  # only the threads below the limit take it
            with when(lies_in(builder, thread.number, int(limit or threads))):
                actions[step.rstrip("01")](int(step.endswith("1")))

    return emulate(kernel_of(body, [("bf16", 512)], [("bf16", 1024)], blocks=2, threads=threads))


@pytest.mark.parametrize(
    ("wrong", "message", "right"),
    [
        ("copy0 commit load0 wait0", "in flight: .* reads 2 bytes .* copy on line", "copy0 commit wait0 load0"),
        ("copy0 commit store0 wait0", "in flight: .* writes 2 bytes", "copy0 commit wait0 store0"),
        ("copy0 wait0 load0", "in flight: .* reads", "copy0 commit wait0 load0"),
        ("copy0 commit barrier ldmatrix0 wait0", "in flight: .* reads 16", "copy0 commit wait0 barrier ldmatrix0"),
        ("copy0 commit wait1 load0", "in flight: .* reads", "copy0 commit commit wait1 load0"),
        ("copy0 commit copy1 commit wait1 load1", "in flight: .* reads", "copy0 commit copy1 commit wait1 load0 wait0"),
        ("copy0 copy0 commit wait0", "in flight: .* writes 16", "copy0 commit wait0 copy0 commit wait0"),
        ("copy0 commit", "ends without waiting .*cp.async", "copy0 commit wait0"),
        ("copy0 commit barrier wait0 load_next0", "a race|in flight", "copy0 commit wait0 any load_next0"),
        ("copy0 commit barrier wait0 mma load_next0<31", "a race: .* wrote", "copy0 commit wait0 barrier load_next0"),
        ("copy0 commit wait0 ldmatrix0", "a race: .* wrote", "copy0 commit wait0 barrier ldmatrix0"),
        ("ldmatrix0 copy0 commit wait0", "a race: .* read", "ldmatrix0 barrier copy0 commit wait0"),
        ("store_next0<31 mma copy0 commit wait0", "a race: .* wrote", "store_next0 barrier copy0 commit wait0"),
        ("mma<48", "diverge: .* the mma on line", "mma<32"),
        ("ldmatrix0<8", "diverge: .* the ldmatrix on line", "ldmatrix0<32"),
        ("any<32", "diverge: .* the barrier on line", "any"),
    ],
)
def test_a_wrong_order_is_a_fault_and_the_right_one_then_runs(wrong, message, right):
    with pytest.raises(DeviceFailure, match=message):
        steps(wrong)
    assert steps(right).read == [2 * 1024 * right.count("copy")]


@pytest.mark.parametrize(
    ("text", "changes", "message"),
    [
        ("ldmatrix0", {"shift": 4}, "misaligned: .* reads 16 bytes .* shared buffer 0"),
        ("ldmatrix1", {"shift": 8}, "out of bounds: thread 63 .* offset 2048 of shared buffer 0"),
        ("copy0 commit wait0", {"shift": 4}, "misaligned: .* writes 16 bytes .* shared buffer 0"),
        ("copy1 commit wait0", {"shift": 8}, "out of bounds: thread 63 .* writes 16 bytes at offset 2048"),
        ("copy0 commit wait0", {"source_shift": 4, "threads": 32}, "misaligned: .* reads 16 bytes .* argument 0"),
        ("copy0 commit wait0", {"source_shift": 8}, r"out of bounds: .* offset 1024 of argument 0.*cp\.async"),
        ("mma", {"threads": 48}, "whole warps"),
        ("ldmatrix0", {"threads": 8}, "whole warps"),
    ],
)
def test_places_and_warps_are_checked(text, changes, message):
    with pytest.raises(DeviceFailure, match=message):
        steps(text, **changes)


@pytest.mark.parametrize(("target", "most"), [("sm_80", 163 << 10), ("sm_86", 99 << 10), ("sm_90", 227 << 10)])
def test_dynamic_shared_memory_is_what_the_launch_gives_within_the_targets_limit(target, most):
    kernel = kernel_of(lambda _, tile: tile.load(ZERO + (most - 1)), [], [("u8", most)], target=target)
    assert emulate(kernel).wavefronts == 1
    with pytest.raises(DeviceFailure, match=f"out of bounds: .* shared buffer 0, which has {most - 1}"):
        emulate(kernel, most - 1)
    with pytest.raises(DeviceFailure, match=f"{target} has at most {most} bytes of shared memory, not {most + 1}"):
        emulate(kernel, most + 1)


@pytest.mark.parametrize(
    ("dtype", "lanes", "place", "wavefronts", "conflicts"),
    [
        ("f32", 1, lambda n: n, 1, 0),
        ("f32", 1, lambda n: n * 2, 2, 1),
        ("f32", 1, lambda n: n * 32, 32, 31),
        ("f32", 1, lambda n: n * 33, 1, 0),
        ("f32", 1, lambda n: n // 16 * 32, 2, 1),  # lanes that want one word share it
        ("u8", 1, lambda n: n, 1, 0),
        ("f32", 2, lambda n: n, 2, 0),
        ("f32", 2, lambda n: n * 2, 4, 2),
        ("f32", 4, lambda n: n, 4, 0),
        ("f32", 4, lambda n: n % 8 * 9 + n // 8 * 128, 4, 0),  # quarters of a warp do not meet
        ("f32", 4, lambda n: n % 4 * 8 + n // 4, 16, 12),
        ("f32", 8, lambda n: n, 16, 8),  # two instructions, each with a stride of 32 bytes
    ],
)
def test_bank_conflicts_of_loads_and_stores(dtype, lanes, place, wavefronts, conflicts):
    def body(thread, tile):
        at = place(thread.number % 32) * lanes + lane(lanes)
        value = tile.load(at)
        thread.barrier()
        tile.store(at, value)

    traffic = emulate(kernel_of(body, [], [(dtype, 2048)], threads=64))
    assert (traffic.wavefronts, traffic.bank_conflicts, traffic.used) == (4 * wavefronts, 4 * conflicts, 0)


@pytest.mark.parametrize(("pitch", "wavefronts"), [(8, 4), (16, 8), (64, 32), (72, 4)])
def test_bank_conflicts_of_copies_and_of_ldmatrix(pitch, wavefronts):
    def body(thread, source, tile):
        tiles.copy_async(tile, thread.number * pitch, source, thread.number * 8)
        tiles.commit_copies(thread.builder)
        tiles.wait_for_copies(thread.builder, 0)
        thread.barrier()
        tiles.load_matrices(tile, thread.number * pitch)

    traffic = emulate(kernel_of(body, [("f16", 256)], [("f16", 32 * pitch)]))
    assert (traffic.wavefronts, traffic.bank_conflicts) == (2 * wavefronts, 2 * (wavefronts - 4))
    assert len(traffic.conflicts_by_line) == (2 if wavefronts > 4 else 0)
    assert (traffic.read, traffic.used, traffic.wide, traffic.moved) == ([512], 512, 512, 512)


def test_a_product_reads_only_what_exists_and_padding_frees_ldmatrix_of_conflicts():
    padded, dense = (emulate(Product("bf16", 40, 72, 32, depth=64, padding=each).kernel()) for each in (8, 0))
    assert padded.read == dense.read == [40 * 72 * 2, 72 * 32 * 2, 0]
    # Each of 4 warps, in each of 2 turns, loads 4 tiles of A with rows of 128 bytes, and 8 of B with rows of 64.
    assert dense.bank_conflicts == 4 * 2 * (4 * 4 * 7 + 8 * 4 * 3)
    # Only the 3 copies of B's 32 phases are left: a phase has two rows of 64 bytes, which start 80 apart.
    assert padded.bank_conflicts == 3 * 32
