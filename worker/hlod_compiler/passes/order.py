"""Lists the passes of the hlo stage, by name and in their order."""

from collections.abc import Callable
from typing import NamedTuple

from hlod_compiler.hlo.graph import Module
from hlod_compiler.hlo.verifier import verify_module
from hlod_compiler.options import Limits, Options
from hlod_compiler.passes import normalize
from hlod_compiler.passes.attention import fuse_attention
from hlod_compiler.passes.attention.operands import absorb_operands
from hlod_compiler.passes.fusion import fuse
from hlod_compiler.passes.layouts import assign_layouts
from hlod_compiler.passes.library_calls import pad_library_calls, use_libraries
from hlod_compiler.passes.partition import partition
from hlod_compiler.passes.products import rewrite_products
from hlod_compiler.passes.simplify import simplify
from hlod_compiler.passes.sorting import plan_sorts
from hlod_ir.diagnostics import InvalidModule


class Pass(NamedTuple):
    run: Callable[[Module, Options, Limits], None]
    is_optional: bool = False  # whether `optimize=false` leaves it out


PASSES = {
    "inline": Pass(lambda module, options, _: normalize.inline_calls(module, options)),
    "partition": Pass(lambda module, *_: partition(module)),
    "static-shapes": Pass(lambda module, *_: normalize.make_shapes_static(module)),
    "expand": Pass(normalize.expand_ops),
    "simplify": Pass(lambda module, *_: simplify(module), is_optional=True),
    "attention": Pass(lambda module, options, _: fuse_attention(module, options), is_optional=True),
    "products": Pass(lambda module, options, _: rewrite_products(module, options), is_optional=True),
    "library-calls": Pass(lambda module, options, _: use_libraries(module, options)),
    "pad-products": Pass(lambda module, options, _: pad_library_calls(module, options), is_optional=True),
    "sorts": Pass(lambda module, options, _: plan_sorts(module, options)),
    "layouts": Pass(lambda module, options, _: assign_layouts(module, options)),
    # The transposes that one library call and the next have asked for often cancel.
    "simplify-again": Pass(lambda module, *_: simplify(module), is_optional=True),
    "attention-operands": Pass(lambda module, *_: absorb_operands(module), is_optional=True),
    "fusion": Pass(lambda module, options, _: fuse(module, options)),
}


class BrokenPass(Exception):
    """A pass left a module that does not verify, which is the compiler's own fault."""


def run_passes(module: Module, options: Options, limits: Limits, last: str | None = None) -> None:
    """Runs all the passes, or stops after the one named `last`."""
    for name, (run, is_optional) in PASSES.items():
        if options.optimize or not is_optional:
            run(module, options, limits)
            if options.verify_passes and options.verify:
                _verify_after(name, module)
        if name == last:
            return


def _verify_after(name: str, module: Module) -> None:
    try:
        verify_module(module)
    except InvalidModule as faults:
        raise BrokenPass(f"after the pass {name}: {faults}") from faults
