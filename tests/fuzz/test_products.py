"""Random products with narrow weights. Their numbers are whole and their scales powers of two, so answers are exact.

Each program is written once over an array module, and NumPy's run of it gives the answer.
"""

import jax.numpy as jnp
import numpy as np
from hypothesis import given, note
from hypothesis import strategies as st

from tests.fuzz.settings import examples
from tests.support import assert_same, hlo_of, run

STORED = (np.int8, np.int8, np.uint8, jnp.int4, jnp.uint4, jnp.float8_e4m3fn, jnp.float8_e5m2, np.float32, jnp.bfloat16)


class Products:
    def __init__(self, random):
        self.random, self.inputs = random, []
        self.dtype = random.choice((jnp.bfloat16, jnp.bfloat16, np.float16, np.float32))
        self.rows = random.choice((1, 1, 2, 3, 8, 9, 16, 20, 32, 50))
        self.depth = random.choice((128, 200, 256, 258, 333, 512, 1056))
        self.columns = random.choice((129, 136, 256, 270, 512))
        x = self.activations()
        products = [self.product(x) for _ in range(random.choice((1, 1, 2, 3)))]
        if len(products) > 1 and self.chance():
            gate, up, *products = products
            products.append(lambda xp, given: xp.where(gate(xp, given) > 0, up(xp, given), -gate(xp, given)))
        self.results = [self.followed(each) for each in products]

    def __call__(self, xp, *given):
        return [result(xp, given) for result in self.results]

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def parameter(self, values):
        self.inputs.append(values)
        number = len(self.inputs) - 1
        return lambda xp, given: given[number]

    def whole(self, dtype, *dims, low=-2, high=3):
        return np.random.default_rng(len(self.inputs)).integers(low, high, dims).astype(dtype)

    def scale(self, *dims):
        return self.parameter((2.0 ** self.whole(np.float32, *dims, low=-1, high=2)).astype(self.dtype))

    def activations(self):
        stored = self.random.choice((self.dtype, self.dtype, np.int8, jnp.float8_e4m3fn))
        x, scale = self.parameter(self.whole(stored, self.rows, self.depth)), self.scale(self.rows, 1)
        change = self.random.choice((lambda x, _: x, lambda x, s: x * s, lambda x, _: x - x.max(1, keepdims=True)))
        return lambda xp, given: change(x(xp, given).astype(self.dtype), scale(xp, given))

    def matrix(self, rows, columns):
        """Gives a matrix of some narrow type: as it is stored, as one of a stack, or unpacked from bytes."""
        axis, way = self.random.randrange(2), self.random.randrange(4)
        if way == 0 and (rows, columns)[axis] % 2 == 0:
            dims = (rows // 2, columns) if axis == 0 else (rows, columns // 2)
            packed, at = self.parameter(self.whole(np.uint8, *dims, low=0, high=256)), axis + self.chance(0.7)
            return lambda xp, given: xp.stack([packed(xp, given) & 15, packed(xp, given) >> 4], at).reshape(rows, -1)
        stored = self.random.choice(STORED)
        low = 0 if stored in (np.uint8, jnp.uint4) else -4
        if way == 1:
            stack, at = self.parameter(self.whole(stored, 2, rows, columns, low=low)), self.parameter(np.int32(1))
            return lambda xp, given: stack(xp, given)[at(xp, given)]
        return self.parameter(self.whole(stored, rows, columns, low=low))

    def weights(self):
        is_transposed = self.chance()
        dims = (self.columns, self.depth) if is_transposed else (self.depth, self.columns)
        groups = self.random.choice([count for count in (1, 1, 2, 4) if self.depth % count == 0])
        matrix, scale, is_scaled = self.matrix(*dims), self.scale(groups, 1, self.columns), self.chance()

        def weights(xp, given):
            wide = matrix(xp, given).astype(self.dtype)
            wide = wide.T if is_transposed else wide
            return (
                (wide.reshape(groups, -1, self.columns) * scale(xp, given)).reshape(wide.shape) if is_scaled else wide
            )

        return weights

    def product(self, x):
        weights, is_swapped = self.weights(), self.chance(0.2)

        def product(xp, given):
            operands = x(xp, given), weights(xp, given)
            if xp is np:
                return np.matmul(*(each.astype(np.float32) for each in operands)).astype(self.dtype)
            return (operands[1].T @ operands[0].T).T if is_swapped else operands[0] @ operands[1]

        return product

    def followed(self, product):
        dims = self.random.choice(((self.columns,), (self.rows, self.columns), (self.rows, 1)))
        other = self.parameter(self.whole(self.dtype, *dims))
        change = self.random.choice((lambda y, _: y, lambda y, z: y + z, lambda y, z: (y * z).astype(np.float32)))
        return lambda xp, given: change(product(xp, given), other(xp, given))


@examples(quick=5)
@given(random=st.randoms(use_true_random=True))
def test_random_products_agree_with_numpy(device, random):
    program = Products(random)
    text = hlo_of(lambda *given: program(jnp, *given), *program.inputs)
    note(text)
    assert_same(run(text, program.inputs, device), program(np, *program.inputs), rtol=0, atol=0)
