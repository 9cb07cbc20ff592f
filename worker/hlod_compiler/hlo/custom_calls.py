"""The targets of the custom calls that the compiler writes or rewrites. rules/custom_calls.py has their shapes.

Those that go to a library just as they are have a record in hlod_ir/library/calls.py instead.
"""

GEMM = "__cublas$gemm"
GEMM_EPILOGUE = "__cublas$lt$matmul"
TRIANGULAR_SOLVE = "__cublas$triangularSolve"
CHOLESKY = "__cusolver$cholesky"
GESVD = "cusolver_gesvd_ffi"
GESVDP = "cusolver_gesvdp_ffi"
SYRK = "cusolver_syrk_ffi"
CHOLESKY_UPDATE = "cu_cholesky_update_ffi"
PERTURBED_SOLVE = "cu_tridiagonal_solve_perturbed"
BLOCK_SCALED_DOT = "__op$block_scaled_dot"
# XLA's own names for factorisations, which TensorFlow and PyTorch/XLA write, as JAX does for a TPU.
XLA_QR, XLA_Q, XLA_EIGH, XLA_LU = "Qr", "ProductOfElementaryHouseholderReflectors", "Eigh", "LuDecomposition"
PERMUTATION = "cu_lu_pivots_to_permutation"
CONV_FORWARD = "__cudnn$convForward"
CONV_BACKWARD_INPUT = "__cudnn$convBackwardInput"
CONV_BACKWARD_FILTER = "__cudnn$convBackwardFilter"
CONV_FUSED = "__cudnn$convBiasActivationForward"
CONVOLUTIONS = (CONV_FORWARD, CONV_BACKWARD_INPUT, CONV_BACKWARD_FILTER, CONV_FUSED)
FMHA_FORWARD = ("__cudnn$fmhaSoftmax", "__cudnn$fmhaScaleBiasSoftmax")
FMHA_BACKWARD = ("__cudnn$fmhaSoftmaxBackward", "__cudnn$fmhaScaleBiasSoftmaxBackward")
# Offloading saves a device's memory and changes no value, so an offloaded array simply stays on the device.
OFFLOADING = ("annotate_device_placement", "MoveToHost", "MoveToDevice", "PinToDevice", "PinToDeviceSram")
HOST_EXECUTE = "HostExecute"
ANNOTATIONS = ("Sharding", "xla.sdy.FuncResultSharding", "LayoutConstraint", *OFFLOADING)
# These enter and leave a manual computation, as Shardy and as GSPMD spell it.
WHOLE_TO_SHARD = ("xla.sdy.GlobalToLocalShape", "SPMDFullToShardShape")
SHARD_TO_WHOLE = ("xla.sdy.LocalToGlobalShape", "SPMDShardToFullShape")
THREEFRY = ("cu_threefry2x32", "cu_threefry2x32_ffi")
