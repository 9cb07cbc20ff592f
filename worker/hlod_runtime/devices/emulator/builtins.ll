; What an instrumented kernel calls. This is one module with scheduler.ll.

@offered = internal global [32 x i32] zeroinitializer
@settled = internal global [32 x i32] zeroinitializer

define i32 @emulator_tid() {
  %wide = load i64, ptr @thread
  %thread = trunc i64 %wide to i32
  ret i32 %thread
}

define i32 @emulator_ctaid() {
  %wide = load i64, ptr @block
  %block = trunc i64 %wide to i32
  ret i32 %block
}

define i32 @emulator_bfly(i64 %site, i32 %value, i32 %offset) {
  %thread = call i32 @emulator_tid()
  %lane = and i32 %thread, 31
  %mine_at = getelementptr i32, ptr @offered, i32 %lane
  store i32 %value, ptr %mine_at
  call void @meet_warp(i64 %site, ptr @settle_shuffle)
  %distance = and i32 %offset, 31
  %partner = xor i32 %lane, %distance
  %theirs_at = getelementptr i32, ptr @settled, i32 %partner
  %theirs = load i32, ptr %theirs_at
  ret i32 %theirs
}

define internal void @settle_shuffle() {
  call void @llvm.memcpy.p0.p0.i64(ptr @settled, ptr @offered, i64 128, i1 false)
  ret void
}

define i1 @emulator_any(i64 %site, i1 %vote) {
  %earlier = load i1, ptr @votes
  %votes = or i1 %earlier, %vote
  store i1 %votes, ptr @votes
  call void @emulator_stop(i64 %site)
  %verdict = load i1, ptr @verdict
  ret i1 %verdict
}

define internal void @check(ptr %pointer, i64 %region, i64 %bytes, i64 %align, i64 %site) alwaysinline {
  store i64 %region, ptr @checked_region
  %regions = load ptr, ptr @regions
  %start_at = getelementptr [2 x i64], ptr %regions, i64 %region, i64 0
  %size_at = getelementptr [2 x i64], ptr %regions, i64 %region, i64 1
  %start = load i64, ptr %start_at
  %size = load i64, ptr %size_at
  %address = ptrtoint ptr %pointer to i64
  %offset = sub i64 %address, %start
  %end = call i64 @llvm.uadd.sat.i64(i64 %offset, i64 %bytes)
  %inside = icmp ule i64 %end, %size
  call void @require(i1 %inside, i64 1, i64 %site, i64 %offset)
  %mask = sub i64 %align, 1
  %excess = and i64 %address, %mask
  %aligned = icmp eq i64 %excess, 0
  call void @require(i1 %aligned, i64 2, i64 %site, i64 %offset)
  ret void
}

define void @emulator_global(ptr %pointer, i64 %region, i64 %bytes, i64 %align, i64 %site) {
  call void @check(ptr %pointer, i64 %region, i64 %bytes, i64 %align, i64 %site)
  call void @record(ptr %pointer, i64 %site)
  ret void
}

define internal void @record(ptr %pointer, i64 %site) alwaysinline {
entry:
  %record = load ptr, ptr @trace
  %tracing = icmp ne ptr %record, null
  br i1 %tracing, label %trace, label %done
trace:
  %end = load ptr, ptr @trace_end
  %room = icmp ult ptr %record, %end
  call void @require(i1 %room, i64 5, i64 %site, i64 0)
  %thread = load i64, ptr @thread
  %thread_at = getelementptr i64, ptr %record, i64 1
  %address_at = getelementptr i64, ptr %record, i64 2
  %next = getelementptr i64, ptr %record, i64 3
  store i64 %site, ptr %record
  store i64 %thread, ptr %thread_at
  store ptr %pointer, ptr %address_at
  store ptr %next, ptr @trace
  br label %done
done:
  ret void
}

define void @emulator_shared(ptr %pointer, i64 %region, i64 %bytes, i64 %align, i64 %site, i64 %writes) {
  call void @check(ptr %pointer, i64 %region, i64 %bytes, i64 %align, i64 %site)
  call void @record(ptr %pointer, i64 %site)
  %thread = load i64, ptr @thread
  call void @touch_shared(ptr %pointer, i64 %bytes, i64 %site, i64 %writes, i64 %thread)
  ret void
}

define internal i64 @offset_in_shared(ptr %pointer) alwaysinline {
  %start = load i64, ptr @shared
  %address = ptrtoint ptr %pointer to i64
  %offset = sub i64 %address, %start
  ret i64 %offset
}

; It is a race if one thread writes a byte and another reads it, with no barrier between.
; A byte that several threads have read, or written, is marked as thread 1024's, which differs from all.
define internal void @touch_shared(ptr %pointer, i64 %bytes, i64 %site, i64 %writes, i64 %thread) {
entry:
  %epoch = load i64, ptr @epoch
  %shadow = load ptr, ptr @shadow
  %me = or i64 %epoch, %thread
  %several = or i64 %epoch, 1024
  %reads = xor i64 %writes, 1
  %first = call i64 @offset_in_shared(ptr %pointer)
  %end = add i64 %first, %bytes
  call void @require_arrived(i64 %first, i64 %end, i64 %site)
  br label %byte
byte:
  %at = phi i64 [%first, %entry], [%next, %byte]
  %opposite_at = getelementptr [2 x i64], ptr %shadow, i64 %at, i64 %reads
  %opposite = load i64, ptr %opposite_at
  %races = call i1 @by_another(i64 %opposite, i64 %me)
  %safe = xor i1 %races, true
  call void @require(i1 %safe, i64 4, i64 %site, i64 %writes)
  %alike_at = getelementptr [2 x i64], ptr %shadow, i64 %at, i64 %writes
  %alike = load i64, ptr %alike_at
  %not_alone = call i1 @by_another(i64 %alike, i64 %me)
  %mark = select i1 %not_alone, i64 %several, i64 %me
  store i64 %mark, ptr %alike_at
  %next = add i64 %at, 1
  %more = icmp ult i64 %next, %end
  br i1 %more, label %byte, label %done
done:
  ret void
}

; Whether a mark is of this epoch and of another thread.
define internal i1 @by_another(i64 %mark, i64 %me) alwaysinline {
  %difference = xor i64 %mark, %me
  %less_one = sub i64 %difference, 1
  %is = icmp ult i64 %less_one, 2047
  ret i1 %is
}

; libm stands in for the rest of libdevice.
define float @emulator_rsqrtf(float %x) {
  %root = call float @llvm.sqrt.f32(float %x)
  %inverse = fdiv float 1.0, %root
  ret float %inverse
}

define double @emulator_rsqrt(double %x) {
  %root = call double @llvm.sqrt.f64(double %x)
  %inverse = fdiv double 1.0, %root
  ret double %inverse
}

define float @emulator_ex2_ftz(float %x) {
  %power = call float @llvm.exp2.f32(float %x)
  %is_subnormal = fcmp olt float %x, -126.0
  %flushed = select i1 %is_subnormal, float 0.0, float %power
  ret float %flushed
}

; LLVM calls this for `fptrunc float to bfloat`, and takes the low half of the register that it returns.
define float @__truncsfbf2(float %x) {
  %bits = bitcast float %x to i32
  %high = lshr i32 %bits, 16
  %odd = and i32 %high, 1
  %nudge = add i32 %odd, 32767
  %nudged = add i32 %bits, %nudge
  %rounded = lshr i32 %nudged, 16
  %is_nan = fcmp uno float %x, %x
  %code = select i1 %is_nan, i32 32767, i32 %rounded
  %result = bitcast i32 %code to float
  ret float %result
}
