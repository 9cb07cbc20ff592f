// StableHLO, as jax.jit(f).lower(x, w).as_text() prints it. "Open file" also takes bytecode, exports and protos.
module @dense {
  func.func public @main(%x: tensor<64x128xf32>, %w: tensor<128x256xf32>) -> tensor<64x256xf32> {
    %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0]
      : (tensor<64x128xf32>, tensor<128x256xf32>) -> tensor<64x256xf32>
    %1 = stablehlo.tanh %0 : tensor<64x256xf32>
    %2 = stablehlo.multiply %0, %1 : tensor<64x256xf32>
    return %2 : tensor<64x256xf32>
  }
}
