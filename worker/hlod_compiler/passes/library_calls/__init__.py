"""Turns dots and convolutions into library calls."""

from hlod_compiler.hlo.graph import Module
from hlod_compiler.options import Options
from hlod_compiler.passes.layouts import lay_out_signature
from hlod_compiler.passes.library_calls.alignment import pad_products
from hlod_compiler.passes.library_calls.convolution import convolution_to_library
from hlod_compiler.passes.library_calls.editor import Editor
from hlod_compiler.passes.library_calls.gemm import dot_to_library
from hlod_compiler.passes.library_calls.svd import as_gesvdj, is_gesvd
from hlod_compiler.passes.rewrite import rewrite

_CONTRACTIONS = {"dot": dot_to_library, "convolution": convolution_to_library}


def use_libraries(module: Module, options: Options) -> None:
    """Makes the calls.

    What the libraries cannot do is left to a kernel, as is every dot and convolution if `optimize` is off.
    """
    if options.optimize:
        lay_out_signature(module)  # now, so that the calls can absorb its transposes
    for computation in module.sequences():
        instructions = computation.find("custom-call", *_CONTRACTIONS)
        if any(map(is_gesvd, instructions)):
            rewrite(computation, lambda op: as_gesvdj(op) if is_gesvd(op) else None)
        contractions = [op for op in instructions if op.opcode in _CONTRACTIONS]
        if options.optimize and contractions:
            editor = Editor(computation, options)
            for contraction in contractions:
                _CONTRACTIONS[contraction.opcode](editor, contraction)


def pad_library_calls(module: Module, options: Options) -> None:
    for computation in () if options.machine.is_host else module.sequences():
        pad_products(computation, options.machine)
