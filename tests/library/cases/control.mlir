// With a trip count the host counts, and the condition is never run. Only the buffers that are used are passed.
// So its flag, which is a result, is zeroed.
// CHECK-LABEL: func @while_body(%arg0: !tfrt.chain, %arg1: !tfrt_gpu.stream, %arg2: !tfrt_gpu.buffer, %arg3: !tfrt_gpu.buffer, %arg4: i64)
// CHECK: tfrt_gpu.outfeed %arg1, %arg3, %arg0 {shape = "f32[2,3]{1,0}"}
// CHECK: %[[NEXT:[0-9]+]] = tfrt.add.i64 %arg4,
// CHECK: %[[TRIPS:[0-9]+]] = tfrt.constant.i64 12
// CHECK: tfrt.less.i64 %[[NEXT]], %[[TRIPS]]
// CHECK-LABEL: func @counted(
// CHECK: %[[ZEROED:[0-9]+]] = tfrt_gpu.mem.set %arg4,
// CHECK-NOT: synchronize
// CHECK: tfrt.while %{{[0-9]+}} @while_body(%[[ZEROED]], %arg1, %arg4, %arg3, %{{[0-9]+}})
func.func @counted(%unused: memref<5xf32>, %x: memref<2x3xf32>, %more: memref<i1>) {
  "lmhlo.while"(%more) ({
    "lmhlo.infeed"(%more) : (memref<i1>) -> ()
    "lmhlo.terminator"() : () -> ()
  }, {
    "lmhlo.outfeed"(%x) : (memref<2x3xf32>) -> ()
    "lmhlo.terminator"() : () -> ()
  }) {trip_count = 12 : i64} : (memref<i1>) -> ()
  "lmhlo.terminator"() : () -> ()
}

// CHECK-LABEL: func @while_condition(
// CHECK: tfrt_gpu.infeed
// CHECK: tfrt_gpu.stream.synchronize
// CHECK: tfrt_gpu.mem.load %{{[0-9]+}}, %{{[0-9]+}} : i1
// CHECK-LABEL: func @while_body_1(
// CHECK: tfrt.case %{{[0-9]+}} [@branch, @branch_1]
// CHECK: tfrt.call @while_condition(
// CHECK-LABEL: func @open_ended(
// CHECK: %[[FIRST:[0-9]+]]:2 = tfrt.call @while_condition(
// CHECK: tfrt.while %[[FIRST]]#1 @while_body_1(%[[FIRST]]#0,
func.func @open_ended(%arena: memref<16xi8>, %more: memref<i1>) {
  %at = arith.constant 8 : index
  %which = memref.view %arena[%at][] : memref<16xi8> to memref<i32>
  "lmhlo.while"(%more) ({
    "lmhlo.infeed"(%more) : (memref<i1>) -> ()
    "lmhlo.terminator"() : () -> ()
  }, {
    "lmhlo.case"(%which) ({
      "lmhlo.infeed"(%which) : (memref<i32>) -> ()
      "lmhlo.terminator"() : () -> ()
    }, {
      "lmhlo.terminator"() : () -> ()
    }) : (memref<i32>) -> ()
    "lmhlo.terminator"() : () -> ()
  }) : (memref<i1>) -> ()
  "lmhlo.terminator"() : () -> ()
}

// CHECK: tfrt_gpu.ccl.group %arg0, {{\[\[}}0], [2, 1]]
// CHECK-LABEL: func @asynchronous(
// CHECK: %[[GROUP:[0-9]+]] = tfrt.once @tfrt_gpu.ccl.group
// CHECK-NEXT: tfrt_gpu.ccl.all_reduce %[[GROUP]], %arg2, %arg2, ncclInt64, ncclMax,
// CHECK-NEXT: tfrt_gpu.ccl.all_reduce %[[GROUP]], %arg3, %arg4, ncclInt64, ncclMax,
// CHECK-NEXT: tfrt_gpu.ccl.execute %arg1, %[[GROUP]],
// CHECK-NEXT: tfrt.return
func.func @asynchronous(%a: memref<3xi64>, %b: memref<5xi64>, %c: memref<5xi64>) {
  %token = "lmhlo_gpu.all_reduce_start"(%a, %b, %a, %c) ({
  ^bb0(%x: tensor<i64>, %y: tensor<i64>):
    %z = mhlo.maximum %y, %x : tensor<i64>
    "mhlo.return"(%z) : (tensor<i64>) -> ()
  }) {replica_groups = dense<[[0, -1], [2, 1]]> : tensor<2x2xi64>}
    : (memref<3xi64>, memref<5xi64>, memref<3xi64>, memref<5xi64>) -> !mhlo.token
  "lmhlo_gpu.all_reduce_done"(%token, %a, %c) : (!mhlo.token, memref<3xi64>, memref<5xi64>) -> ()
  "lmhlo.terminator"() : () -> ()
}
