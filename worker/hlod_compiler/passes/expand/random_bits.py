"""Implements the two counter-based generators of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".

Counters are dealt out to elements as XLA deals them, so a state gives the same bits here and there.
"""

import math
from collections.abc import Sequence

from hlod_compiler.hlo import build
from hlod_compiler.hlo.build import apply
from hlod_compiler.hlo.graph import Instruction

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)

Words = list[Instruction]  # u32 arrays of one shape
Drawn = tuple[Instruction, list[Instruction]]  # the bits, and the counter's u64 words after them


def threefry(key: Instruction, counter: Instruction, dims: Sequence[int], wide: bool) -> Drawn:
    """Returns random bits, as u64 if `wide` and else as u32, and the next counter.

    The key and the counter are u64 scalars.
    """
    sizes = tuple(dims) or (1,)
    split = next((d for d, size in enumerate(sizes) if size % 2 == 0), sizes.index(max(sizes)))
    before, half, after = sizes[:split], -(-sizes[split] // 2), sizes[split + 1 :]
    drawn = tuple(dims) if wide else (*before, half, 1, *after)
    words = threefry_rounds(_halves(key), _halves(_counters(counter, drawn)))
    advanced = [apply("add", counter, math.prod(drawn))]
    if wide:
        return _joined(*words), advanced
    interleaved = build.reshape(build.concatenate(words, split + 1), (*before, 2 * half, *after))
    return build.reshape(build.slice_along(interleaved, split, 0, sizes[split]), dims), advanced


def philox(key: Instruction, counter: Sequence[Instruction], dims: Sequence[int], wide: bool) -> Drawn:
    """Works like `threefry`, but its counter has a low and a high word."""
    size, per_counter = math.prod(dims), 2 if wide else 4
    drawn = (-(-size // per_counter), 1)
    low, high = counter
    lows = _counters(low, drawn)
    highs = _carried(build.broadcast(high, drawn), lows, build.broadcast(low, drawn))
    words = _philox_rounds(_halves(key), _halves(lows) + _halves(highs))
    columns = [_joined(*words[:2]), _joined(*words[2:])] if wide else words
    flat = build.reshape(build.concatenate(columns, 1), [drawn[0] * per_counter])
    advanced = apply("add", low, drawn[0])
    return build.reshape(build.slice_along(flat, 0, 0, size), dims), [advanced, _carried(high, advanced, low)]


def threefry_rounds(key: Words, words: Words) -> Words:
    schedule = [*key, apply("xor", apply("xor", *key), _KEY_PARITY)]

    def injected(word: Instruction, key_word: Instruction) -> Instruction:
        return apply("add", word, key_word if key_word.dims else build.broadcast(key_word, word.dims))

    x, y = map(injected, words, key)
    for block in range(1, 6):
        for distance in _ROTATIONS[(block - 1) % 2]:
            x = apply("add", x, y)
            y = apply("xor", x, apply("or", apply("shift-left", y, distance), _shifted_down(y, 32 - distance)))
        x, y = injected(x, schedule[block % 3]), injected(y, apply("add", schedule[(block + 1) % 3], block))
    return [x, y]


def _philox_rounds(key: Words, words: Words) -> Words:
    for _ in range(10):
        mixed = []
        for multiplied, multiplier, other, key_word in zip((2, 0), _MULTIPLIERS[::-1], (1, 3), key, strict=True):
            high = apply("xor", apply("mulhi", words[multiplied], multiplier), words[other])
            mixed += [apply("xor", high, build.broadcast(key_word, high.dims))]
            mixed += [apply("multiply", words[multiplied], multiplier)]
        words, key = mixed, [apply("add", word, step) for word, step in zip(key, _KEY_STEPS, strict=True)]
    return words


def _counters(first: Instruction, dims: Sequence[int]) -> Instruction:
    return apply("add", build.broadcast(first, dims), build.reshape(build.iota("u64", [math.prod(dims)], 0), dims))


def _carried(high: Instruction, new_low: Instruction, old_low: Instruction) -> Instruction:
    return apply("add", high, build.convert(build.compare(new_low, "LT", old_low), "u64"))


def _shifted_down(x: Instruction, distance: int) -> Instruction:
    return apply("shift-right-logical", x, distance)


def _halves(x: Instruction) -> Words:
    return [build.convert(x, "u32"), build.convert(_shifted_down(x, 32), "u32")]


def _joined(low: Instruction, high: Instruction) -> Instruction:
    return apply("or", build.convert(low, "u64"), apply("shift-left", build.convert(high, "u64"), 32))
