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

# Collectives come last: they involve other GPUs, and trouble there must not keep the rest from running.
PROGRAMS = [
    program
    for family in (
        kernels,
        attention,
        sorts,
        control,
        blas,
        products,
        solvers,
        fft,
        convolutions,
        cudnn_attention,
        collectives,
    )
    for program in family.PROGRAMS
]
