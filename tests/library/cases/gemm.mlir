// A row-major product is asked for as its transpose: A is rhs, m counts its columns.
// CHECK-LABEL: func @row_major(
// CHECK: %[[M:[0-9]+]] = tfrt.constant.i32 7
// CHECK: %[[N:[0-9]+]] = tfrt.constant.i32 3
// CHECK: %[[K:[0-9]+]] = tfrt.constant.i32 5
// CHECK: %[[ALPHA:[0-9]+]] = tfrt.constant.f32 2.500000e-01
// CHECK: %[[LDA:[0-9]+]] = tfrt.constant.i32 5
// CHECK: %[[LDB:[0-9]+]] = tfrt.constant.i32 5
// CHECK: %[[BETA:[0-9]+]] = tfrt.constant.f32 0.000000e+00
// CHECK: %[[LDC:[0-9]+]] = tfrt.constant.i32 7
// CHECK: tfrt_gpu.blas.gemm.algo CUBLAS_GEMM_ALGO7
// CHECK: tfrt_gpu.blas.gemm %{{[0-9]+}}, %arg1, CUBLAS_OP_T, CUBLAS_OP_N, %[[M]], %[[N]], %[[K]], %[[ALPHA]],
// CHECK-SAME: %arg4, CUDA_R_16BF, %[[LDA]], %arg3, CUDA_R_16BF, %[[LDB]], %[[BETA]], %arg2, CUDA_R_32F, %[[LDC]],
// CHECK-SAME: CUBLAS_COMPUTE_32F,
func.func @row_major(%out: memref<3x7xf32>, %lhs: memref<3x5xbf16>, %rhs: memref<7x5xbf16>) {
  "lmhlo_gpu.gemm"(%lhs, %rhs, %out) {
    dot_dimension_numbers = #mhlo.dot<lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [1]>,
    alpha_real = 0.25, alpha_imag = 0.0, algorithm = 7
  } : (memref<3x5xbf16>, memref<7x5xbf16>, memref<3x7xf32>) -> ()
  "lmhlo.terminator"() : () -> ()
}

// CHECK-LABEL: func @column_major(
// CHECK: %[[M:[0-9]+]] = tfrt.constant.i32 3
// CHECK: %[[N:[0-9]+]] = tfrt.constant.i32 7
// CHECK: %[[K:[0-9]+]] = tfrt.constant.i32 5
// CHECK: %[[ALPHA:[0-9]+]] = tfrt.constant.complex128 1.000000e+00, -2.000000e+00
// CHECK: %[[LDA:[0-9]+]] = tfrt.constant.i32 5
// CHECK: %[[LDB:[0-9]+]] = tfrt.constant.i32 7
// CHECK: %[[LDC:[0-9]+]] = tfrt.constant.i32 3
// CHECK: CUBLAS_OP_T, CUBLAS_OP_T, %[[M]], %[[N]], %[[K]], %[[ALPHA]], %arg2, CUDA_C_64F, %[[LDA]],
// CHECK-SAME: %arg3, CUDA_C_64F, %[[LDB]], %{{[0-9]+}}, %arg4, CUDA_C_64F, %[[LDC]], CUBLAS_COMPUTE_64F,
#columns = affine_map<(d0, d1) -> (d0 + d1 * 3)>
func.func @column_major(
    %lhs: memref<3x5xcomplex<f64>>, %rhs: memref<5x7xcomplex<f64>>, %out: memref<3x7xcomplex<f64>, #columns>) {
  "lmhlo_gpu.gemm"(%lhs, %rhs, %out) {
    dot_dimension_numbers = #mhlo.dot<lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [0]>,
    alpha_real = 1.0, alpha_imag = -2.0
  } : (memref<3x5xcomplex<f64>>, memref<5x7xcomplex<f64>>, memref<3x7xcomplex<f64>, #columns>) -> ()
  "lmhlo.terminator"() : () -> ()
}

// The matrices of lhs are interleaved, as attention's heads are.
// CHECK-LABEL: func @batched(
// CHECK: %[[LDA:[0-9]+]] = tfrt.constant.i32 7
// CHECK: tfrt.constant.f32 1.000000e+00
// CHECK: %[[LDA:[0-9]+]] = tfrt.constant.i32 7
// CHECK: %[[LDB:[0-9]+]] = tfrt.constant.i32 10
// CHECK: %[[STRIDE_A:[0-9]+]] = tfrt.constant.i64 35
// CHECK: %[[STRIDE_B:[0-9]+]] = tfrt.constant.i64 5
// CHECK: %[[STRIDE_C:[0-9]+]] = tfrt.constant.i64 21
// CHECK: %[[COUNT:[0-9]+]] = tfrt.constant.i32 2
// CHECK: tfrt_gpu.blas.gemm.batch
// CHECK-SAME: %arg3, CUDA_R_32F, %[[LDA]], %[[STRIDE_A]], %arg2, CUDA_R_32F, %[[LDB]], %[[STRIDE_B]],
// CHECK-SAME: %[[STRIDE_C]], %[[COUNT]], CUBLAS_COMPUTE_32F_FAST_TF32,
func.func @batched(%lhs: memref<3x2x5xf32>, %rhs: memref<2x5x7xf32>, %out: memref<2x3x7xf32>) {
  "lmhlo_gpu.gemm"(%lhs, %rhs, %out) {
    dot_dimension_numbers = #mhlo.dot<lhs_batching_dimensions = [1], rhs_batching_dimensions = [0],
                                      lhs_contracting_dimensions = [2], rhs_contracting_dimensions = [1]>,
    alpha_real = 1.0, alpha_imag = 0.0, precision_config = [#mhlo<"precision DEFAULT">, #mhlo<"precision DEFAULT">]
  } : (memref<3x2x5xf32>, memref<2x5x7xf32>, memref<2x3x7xf32>) -> ()
  "lmhlo.terminator"() : () -> ()
}

// The addend already lies in the output.
// CHECK-LABEL: func @epilogue(
// CHECK-NOT: mem.copy
// CHECK: %[[BETA:[0-9]+]] = tfrt.constant.f32 3.000000e+00
// CHECK: tfrt_gpu.blas.gemm.epilogue
// CHECK-SAME: %[[BETA]], %arg5, CUDA_R_16F, %{{[0-9]+}}, CUBLAS_COMPUTE_32F, %arg4, CUBLASLT_EPILOGUE_GELU_BIAS, %{{[0-9]+}}
func.func @epilogue(%lhs: memref<3x5xf16>, %rhs: memref<5x7xf16>, %bias: memref<7xf16>, %out: memref<3x7xf16>) {
  "lmhlo_gpu.gemm_bias_activation"(%lhs, %rhs, %bias, %out, %out) {
    dot_dimension_numbers = #mhlo.dot<lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [0]>,
    alpha_real = 1.0, alpha_imag = 0.0, beta = 3.0, activation_mode = #lmhlo_gpu<"activation Gelu">
  } : (memref<3x5xf16>, memref<5x7xf16>, memref<7xf16>, memref<3x7xf16>, memref<3x7xf16>) -> ()
  "lmhlo.terminator"() : () -> ()
}
