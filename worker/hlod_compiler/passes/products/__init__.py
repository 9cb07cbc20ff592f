"""Rewrites the products that a plain GEMM would do with a widened copy, with wasted work or in more steps."""

from hlod_compiler.hlo.graph import Module
from hlod_compiler.options import Options
from hlod_compiler.passes.layouts import lay_out_signature
from hlod_compiler.passes.library_calls.editor import Editor
from hlod_compiler.passes.products.few_rows import fuse_few_rows, has_few_rows
from hlod_compiler.passes.products.quantised import is_quantised, quantised_to_library
from hlod_compiler.passes.products.ragged import fuse_ragged_dots


def rewrite_products(module: Module, options: Options) -> None:
    on_a_gpu = not options.machine.is_host
    for computation in module.sequences():
        products = computation.find("dot", "ragged-dot")
        if on_a_gpu and any(op.opcode == "ragged-dot" for op in products):
            lay_out_signature(module)  # now, so that the kernels can absorb its transposes
            fuse_ragged_dots(computation)
        if on_a_gpu and any(map(has_few_rows, products)):
            lay_out_signature(module)
            fuse_few_rows(computation, options.machine)
        if any(map(is_quantised, products)):
            editor = Editor(computation, options)
            for dot in filter(is_quantised, computation.find("dot")):
                quantised_to_library(editor, dot)
