"""Tells a user what to do about a custom call that hlod does not know."""


def why_unknown(target: str) -> str:
    if target.startswith("lapack_") and target.endswith(("gees_ffi", "gehrd_ffi")):
        advice = "JAX has schur and hessenberg only for a CPU. For a diagonalisable matrix, jnp.linalg.eig may serve"
    elif target.startswith("lapack_"):
        advice = (
            "JAX calls LAPACK when it lowers for a CPU. Lower for cuda, which needs no GPU: "
            'jax.jit(f).trace(*args).lower(lowering_platforms=("cuda",)).as_text("hlo")'
        )
    elif target.startswith(("cu_", "cusolver_", "cusparse_")):
        advice = (
            "docs/library-calls.md lists the calls of NVIDIA's libraries that hlod has. "
            'JAX writes many of the others in plain ops under .lower(lowering_platforms=("tpu",))'
        )
    elif target.startswith("__cudnn$fmha") and "Dropout" in target:
        advice = (
            "only cuDNN can draw the random numbers of its dropout. Write the attention and its dropout in plain ops"
        )
    elif target.startswith("__cudnn$fmha"):
        advice = (
            "of cuDNN's attention, hlod has the bf16 and f16 calls that docs/ops.md lists. "
            'Use one of those types, or implementation="xla", which hlod fuses too'
        )
    elif "callback" in target:
        advice = (
            "it calls back into the Python process that made the module. "
            "Remove jax.debug.print, jax.debug.callback, jax.pure_callback and io_callback from the function"
        )
    elif target == "CustomSPMDPartitioning":
        advice = "it comes from custom_partitioning, which calls back into Python. Write that part with shard_map"
    else:
        advice = "hlod runs only the custom calls in its own table, which docs/ops.md lists"
    return f"the custom call {target!r} is not supported: {advice}"
