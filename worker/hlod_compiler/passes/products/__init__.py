"""The products that get kernels of our own, where a library would need a widened copy or more steps."""

from hlod_compiler.hlo.graph import Module
from hlod_compiler.options import Options
from hlod_compiler.passes.layouts import lay_out_signature
from hlod_compiler.passes.products.few_rows import fuse_few_rows, has_few_rows


def fuse_products(module: Module, options: Options) -> None:
    if options.machine.is_host:
        return
    for computation in module.sequences():
        if any(map(has_few_rows, computation.instructions())):
            lay_out_signature(module)  # now, so that the kernels can absorb its transposes
            fuse_few_rows(computation, options.machine)
