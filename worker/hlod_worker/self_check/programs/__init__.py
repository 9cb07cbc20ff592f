"""The tables of programs. To check something new, add an entry to the table of its family."""

from hlod_worker.self_check.programs import (
    attention,
    blas,
    collectives,
    control,
    convolutions,
    cudnn_attention,
    fft,
    kernels,
    products,
    solvers,
    sorts,
)

_FAMILIES = kernels, attention, sorts, control, blas, products, fft, convolutions, cudnn_attention, solvers, collectives

# The essential ones come first. The check gives up after a few errors, and must not pass a card without running them.
PROGRAMS = sorted((each for family in _FAMILIES for each in family.PROGRAMS), key=lambda each: not each.essential)
