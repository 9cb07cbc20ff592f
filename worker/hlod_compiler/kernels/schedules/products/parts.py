"""Divides a fusion of products into independent parts. Products that meet in a result, as a gate's do, are one part."""

from collections.abc import Sequence

from hlod_compiler.hlo.graph import Computation, Instruction, postorder
from hlod_compiler.kernels import tiles
from hlod_compiler.kernels.schedules.config import Machine
from hlod_compiler.kernels.schedules.grid import Results
from hlod_compiler.kernels.schedules.products.operands import Operand, storage_of
from hlod_compiler.kernels.schedules.products.sums import ScalarSums, Sums, TensorSums
from hlod_compiler.passes.fusion.in_place import results_of
from hlod_compiler.passes.matrices import Matrices, Product
from hlod_ir.diagnostics import require

_MOST_ROWS, _MOST_PRODUCTS = 32, 4
_LEAST_HEIGHT = 8  # a vector of x, if it holds halves


class Part:
    def __init__(self, machine: Machine, dots: Sequence[Instruction], results: Results) -> None:
        self.products, self.results = [Product.of(dot) for dot in dots], results
        first = self.products[0]
        self.batch, self.rows, self.depth, self.columns = first.sizes
        _check(self.products, results)
        on_tensor_cores = first.factor_type in tiles.HALVES and not machine.is_host
        self.sums: Sums = TensorSums(self.rows) if on_tensor_cores else ScalarSums(self.rows, first.dot.dtype)

        def operand(matrices: Matrices) -> Operand:
            dtype = first.factor_type if on_tensor_cores and first.factor_type else self.sums.dtype
            return Operand(matrices, storage_of(machine, matrices), dtype)

        self.x = [operand(product.x.transposed()) for product in self.products]
        self.weights = [operand(product.weights) for product in self.products]
        storages = [operand.storage for operand in self.weights]
        # The neighbouring columns that one load can give, and the least of the depth that a thread takes in a turn.
        self.column_run = max([1, *(each.widest_run for each in storages if each.along_rows)])
        self.least_height = max([_LEAST_HEIGHT, *(each.widest_run for each in storages if not each.along_rows)])

    @property
    def bytes_each(self) -> float:
        """Gives the bytes of weights for one column and one step of the depth."""
        return sum(operand.storage.bytes_each for operand in self.weights)


def parts_of_products(machine: Machine, computation: Computation) -> list[Part]:
    found: list[tuple[list[Instruction], list[tuple[Instruction, int]]]] = []
    for number, result in enumerate(results_of(computation)):
        dots, results = [op for op in postorder([result]) if op.opcode == "dot"], [(result, number)]
        require(dots, "each result of this schedule must be computed from a dot")
        for other in [other for other in found if not set(dots).isdisjoint(other[0])]:
            found.remove(other)
            dots, results = list(dict.fromkeys(other[0] + dots)), other[1] + results
        found.append((dots, results))
    return [Part(machine, *each) for each in found]


def _check(products: Sequence[Product], results: Results) -> None:
    first = products[0]
    require(len(products) <= _MOST_PRODUCTS, f"at most {_MOST_PRODUCTS} dots can meet in this schedule's results")
    require(all(first.sizes) and first.sizes[1] <= _MOST_ROWS, f"this schedule's dots have 1 to {_MOST_ROWS} rows")
    require(first.factor_type, "this schedule sums floats in f32, or integers in s32")
    require(
        len({(each.sizes, each.is_transposed, each.factor_type) for each in products}) == 1,
        "dots that meet in a result must be alike in their sizes and types",
    )
    require(all(op.shape.size == first.dot.shape.size for op, _ in results), "each result must have its dot's size")
