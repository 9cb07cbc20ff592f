; mma.sync and ldmatrix. This is one module with scheduler.ll.
;
; Each lane leaves its operands in a table and stops. When all have, one call does the work of the whole warp.
; Lane 4g + t has two neighbouring elements, 2t and 2t + 1, of row g of each 8 x 8 matrix (or of column g, for B).

@a = internal global [16 x [16 x float]] zeroinitializer, align 32
@b = internal global [16 x [8 x float]] zeroinitializer, align 32
@c = internal global [16 x [8 x float]] zeroinitializer, align 32
@d = internal global [16 x [8 x float]] zeroinitializer, align 32
@rows_offered = internal global [32 x [8 x i16]] zeroinitializer, align 16
@rows_settled = internal global [32 x [8 x i16]] zeroinitializer, align 16

define <4 x float> @emulator_mma_bf16(i64 %site, i32 %a0, i32 %a1, i32 %a2, i32 %a3, i32 %b0, i32 %b1,
                                      float %c0, float %c1, float %c2, float %c3) {
  %wide_a0 = call <2 x float> @widen_bf16(i32 %a0)
  %wide_a1 = call <2 x float> @widen_bf16(i32 %a1)
  %wide_a2 = call <2 x float> @widen_bf16(i32 %a2)
  %wide_a3 = call <2 x float> @widen_bf16(i32 %a3)
  %wide_b0 = call <2 x float> @widen_bf16(i32 %b0)
  %wide_b1 = call <2 x float> @widen_bf16(i32 %b1)
  call void @offer_a(<2 x float> %wide_a0, <2 x float> %wide_a1, <2 x float> %wide_a2, <2 x float> %wide_a3)
  call void @offer_b(<2 x float> %wide_b0, <2 x float> %wide_b1)
  %sums = call <4 x float> @accumulate(i64 %site, float %c0, float %c1, float %c2, float %c3)
  ret <4 x float> %sums
}

define <4 x float> @emulator_mma_f16(i64 %site, <2 x half> %a0, <2 x half> %a1, <2 x half> %a2, <2 x half> %a3,
                                     <2 x half> %b0, <2 x half> %b1, float %c0, float %c1, float %c2, float %c3) {
  %wide_a0 = fpext <2 x half> %a0 to <2 x float>
  %wide_a1 = fpext <2 x half> %a1 to <2 x float>
  %wide_a2 = fpext <2 x half> %a2 to <2 x float>
  %wide_a3 = fpext <2 x half> %a3 to <2 x float>
  %wide_b0 = fpext <2 x half> %b0 to <2 x float>
  %wide_b1 = fpext <2 x half> %b1 to <2 x float>
  call void @offer_a(<2 x float> %wide_a0, <2 x float> %wide_a1, <2 x float> %wide_a2, <2 x float> %wide_a3)
  call void @offer_b(<2 x float> %wide_b0, <2 x float> %wide_b1)
  %sums = call <4 x float> @accumulate(i64 %site, float %c0, float %c1, float %c2, float %c3)
  ret <4 x float> %sums
}

define internal <2 x float> @widen_bf16(i32 %word) alwaysinline {
  %codes = bitcast i32 %word to <2 x i16>
  %low = zext <2 x i16> %codes to <2 x i32>
  %high = shl <2 x i32> %low, splat (i32 16)
  %pair = bitcast <2 x i32> %high to <2 x float>
  ret <2 x float> %pair
}

define internal i64 @lane_g() alwaysinline {
  %thread = load i64, ptr @thread
  %quad = lshr i64 %thread, 2
  %g = and i64 %quad, 7
  ret i64 %g
}

define internal i64 @lane_2t() alwaysinline {
  %thread = load i64, ptr @thread
  %t = and i64 %thread, 3
  %twice = shl i64 %t, 1
  ret i64 %twice
}

define internal void @offer_a(<2 x float> %a0, <2 x float> %a1, <2 x float> %a2, <2 x float> %a3) alwaysinline {
  %row = call i64 @lane_g()
  %k = call i64 @lane_2t()
  %at0 = getelementptr [16 x float], ptr @a, i64 %row, i64 %k
  %at1 = getelementptr [16 x float], ptr %at0, i64 8, i64 0
  %at2 = getelementptr [16 x float], ptr %at0, i64 0, i64 8
  %at3 = getelementptr [16 x float], ptr %at0, i64 8, i64 8
  store <2 x float> %a0, ptr %at0
  store <2 x float> %a1, ptr %at1
  store <2 x float> %a2, ptr %at2
  store <2 x float> %a3, ptr %at3
  ret void
}

define internal void @offer_b(<2 x float> %b0, <2 x float> %b1) alwaysinline {
  %column = call i64 @lane_g()
  %k = call i64 @lane_2t()
  %at0 = getelementptr [8 x float], ptr @b, i64 %k, i64 %column
  %at1 = getelementptr [8 x float], ptr %at0, i64 8
  call void @store_down(<2 x float> %b0, ptr %at0)
  call void @store_down(<2 x float> %b1, ptr %at1)
  ret void
}

define internal void @store_down(<2 x float> %pair, ptr %at) alwaysinline {
  %upper = extractelement <2 x float> %pair, i32 0
  %lower = extractelement <2 x float> %pair, i32 1
  %below = getelementptr [8 x float], ptr %at, i64 1
  store float %upper, ptr %at
  store float %lower, ptr %below
  ret void
}

; Offers this lane's part of C, waits for the warp, and gives its part of D.
define internal <4 x float> @accumulate(i64 %site, float %c0, float %c1, float %c2, float %c3) alwaysinline {
  %row = call i64 @lane_g()
  %column = call i64 @lane_2t()
  %at0 = getelementptr [8 x float], ptr @c, i64 %row, i64 %column
  %at1 = getelementptr [8 x float], ptr %at0, i64 0, i64 1
  %at2 = getelementptr [8 x float], ptr %at0, i64 8, i64 0
  %at3 = getelementptr [8 x float], ptr %at0, i64 8, i64 1
  store float %c0, ptr %at0
  store float %c1, ptr %at1
  store float %c2, ptr %at2
  store float %c3, ptr %at3
  call void @meet_warp(i64 %site, ptr @multiply)
  %upper_at = getelementptr [8 x float], ptr @d, i64 %row, i64 %column
  %lower_at = getelementptr [8 x float], ptr %upper_at, i64 8
  %upper = load <2 x float>, ptr %upper_at
  %lower = load <2 x float>, ptr %lower_at
  %sums = shufflevector <2 x float> %upper, <2 x float> %lower, <4 x i32> <i32 0, i32 1, i32 2, i32 3>
  ret <4 x float> %sums
}

; D = A B + C, a row of eight at a time. PTX leaves the order and the rounding of the sums open.
define internal void @multiply() {
entry:
  call void @llvm.memcpy.p0.p0.i64(ptr @d, ptr @c, i64 512, i1 false)
  br label %term
term:
  %step = phi i64 [0, %entry], [%next, %term]
  %k = lshr i64 %step, 4
  %row = and i64 %step, 15
  %a_at = getelementptr [16 x float], ptr @a, i64 %row, i64 %k
  %b_at = getelementptr <8 x float>, ptr @b, i64 %k
  %d_at = getelementptr <8 x float>, ptr @d, i64 %row
  %factor = load <1 x float>, ptr %a_at
  %factors = shufflevector <1 x float> %factor, <1 x float> poison, <8 x i32> zeroinitializer
  %b_row = load <8 x float>, ptr %b_at
  %before = load <8 x float>, ptr %d_at
  %after = call <8 x float> @llvm.fma.v8f32(<8 x float> %factors, <8 x float> %b_row, <8 x float> %before)
  store <8 x float> %after, ptr %d_at
  %next = add i64 %step, 1
  %more = icmp ult i64 %next, 256
  br i1 %more, label %term, label %done
done:
  ret void
}

; Lane 8m + r points at row r of matrix m. The row goes to other lanes, so it counts as read by none in particular.
define <4 x i32> @emulator_ldmatrix(i64 %site, ptr %pointer, i64 %region, i1 %transposed) {
entry:
  call void @check(ptr %pointer, i64 %region, i64 16, i64 16, i64 %site)
  call void @record(ptr %pointer, i64 %site)
  call void @touch_shared(ptr %pointer, i64 16, i64 %site, i64 0, i64 1025)
  %thread = load i64, ptr @thread
  %lane = and i64 %thread, 31
  %row = load <8 x i16>, ptr %pointer
  %row_at = getelementptr [8 x i16], ptr @rows_offered, i64 %lane
  store <8 x i16> %row, ptr %row_at
  call void @meet_warp(i64 %site, ptr @settle_rows)
  %g = call i64 @lane_g()
  %twice_t = call i64 @lane_2t()
  %i = select i1 %transposed, i64 %twice_t, i64 %g
  %j = select i1 %transposed, i64 %g, i64 %twice_t
  %apart = select i1 %transposed, i64 8, i64 1
  br label %matrix
matrix:
  %m = phi i64 [0, %entry], [%next, %matrix]
  %words = phi <4 x i32> [poison, %entry], [%more_words, %matrix]
  %first_at = getelementptr [8 x [8 x i16]], ptr @rows_settled, i64 %m, i64 %i, i64 %j
  %second_at = getelementptr i16, ptr %first_at, i64 %apart
  %first = load <1 x i16>, ptr %first_at
  %second = load <1 x i16>, ptr %second_at
  %pair = shufflevector <1 x i16> %first, <1 x i16> %second, <2 x i32> <i32 0, i32 1>
  %word = bitcast <2 x i16> %pair to <1 x i32>
  %spread = shufflevector <1 x i32> %word, <1 x i32> poison, <4 x i32> zeroinitializer
  %more_words = shufflevector <4 x i32> %words, <4 x i32> %spread, <4 x i32> <i32 1, i32 2, i32 3, i32 4>
  %next = add i64 %m, 1
  %more = icmp ult i64 %next, 4
  br i1 %more, label %matrix, label %done
done:
  ret <4 x i32> %more_words
}

define internal void @settle_rows() {
  call void @llvm.memcpy.p0.p0.i64(ptr @rows_settled, ptr @rows_offered, i64 512, i1 false)
  ret void
}
