; Runs a grid, one block at a time and one warp at a time, with a fiber for each thread.
;
; A fiber runs until it stops: at a barrier (a positive site), at an instruction of the whole warp, such as a shuffle
; (a negative one), or at its end (0).
; A site is a line of the kernel's text. Lanes must all stop at the same site, and so must warps.

; Saves the registers that a callee must keep, swaps stacks, and goes on where the other fiber left off.
module asm ".text"
module asm "switch_fiber:"
module asm "  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15"
module asm "  mov %rsp, (%rdi); mov %rsi, %rsp"
module asm "  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp"
module asm "  pop %rax; jmp *%rax"
declare dso_local void @switch_fiber(ptr %save_here, ptr %resume)

; What Python sets.
@kernel = global ptr null          ; void(ptr regions)
@regions = global ptr null         ; a {start, size} for each argument and each shared buffer
@blocks = global i64 0
@threads = global i64 0
@first_turn = global i64 0         ; it runs the blocks that come at these places in the order
@end_turn = global i64 0
@cooperative = global i64 0        ; whether threads ever wait for each other
@shared = global ptr null
@shared_bytes = global i64 0       ; a multiple of 16
@shadow = global ptr null          ; each shared byte's last read and write: epoch + thread
@stack_tops = global ptr null      ; one for each thread, and then the scheduler's
@trace = global ptr null           ; where the next access of memory is recorded, if anywhere
@trace_end = global ptr null

; What it reads.
@fault = global i64 0              ; see faults.py
@fault_site = global i64 0
@fault_detail = global i64 0
@checked_region = global i64 0  ; that of the latest access
@block = global i64 0
@thread = global i64 0

@launcher = internal global ptr null
@scheduler = internal global ptr null
@fibers = internal global [1024 x ptr] zeroinitializer
@stopped_at = internal global i64 0
@direction = internal global i64 0
@warp_work = internal global ptr null  ; void(), to call once all lanes of the warp have stopped
@votes = internal global i1 false  ; the or of what threads have brought to the coming barrier
@verdict = internal global i1 false  ; the same, of the last one
@epoch = internal global i64 0     ; counts blocks and barriers, in units of 2048

define void @launch() {
  store i64 0, ptr @fault
  %fiber = call ptr @new_fiber(i64 1024, ptr @run_grid)
  call void @switch_fiber(ptr @launcher, ptr %fiber)
  call void @forget_copies()
  ret void
}

; Ends the launch. The fibers are left as they are.
define internal void @finish(i64 %fault, i64 %site, i64 %detail) noreturn {
  store i64 %fault, ptr @fault
  store i64 %site, ptr @fault_site
  store i64 %detail, ptr @fault_detail
  %launcher = load ptr, ptr @launcher
  call void @switch_fiber(ptr @scheduler, ptr %launcher)
  unreachable
}

define internal void @require(i1 %holds, i64 %fault, i64 %site, i64 %detail) alwaysinline {
  br i1 %holds, label %fine, label %broken
broken:
  call void @finish(i64 %fault, i64 %site, i64 %detail)
  unreachable
fine:
  ret void
}

; A stack as switch_fiber leaves one: six registers, where to go on, and a word that aligns it as a call would.
define internal ptr @new_fiber(i64 %slot, ptr %body) alwaysinline {
  %tops = load ptr, ptr @stack_tops
  %top_at = getelementptr ptr, ptr %tops, i64 %slot
  %top = load ptr, ptr %top_at
  %body_at = getelementptr ptr, ptr %top, i64 -2
  store ptr %body, ptr %body_at
  %stack = getelementptr ptr, ptr %top, i64 -8
  ret ptr %stack
}

; Whose turn it is: the even ones upwards and then the odd ones downwards, or the mirror image of that.
; Code that counts on either order of its neighbours goes wrong.
define internal i64 @in_turn(i64 %turn, i64 %count, i64 %direction) alwaysinline {
  %even = shl i64 %turn, 1
  %twice = shl i64 %count, 1
  %not_even = xor i64 %even, -1
  %odd = add i64 %twice, %not_even
  %rising = icmp ult i64 %even, %count
  %place = select i1 %rising, i64 %even, i64 %odd
  %not_place = xor i64 %place, -1
  %mirrored = add i64 %count, %not_place
  %mirror = trunc i64 %direction to i1
  %chosen = select i1 %mirror, i64 %mirrored, i64 %place
  ret i64 %chosen
}

define internal void @next_epoch() alwaysinline {
  %epoch = load i64, ptr @epoch
  %later = add i64 %epoch, 2048
  store i64 %later, ptr @epoch
  %direction = load i64, ptr @direction
  %opposite = xor i64 %direction, 1
  store i64 %opposite, ptr @direction
  %votes = load i1, ptr @votes
  store i1 %votes, ptr @verdict
  store i1 false, ptr @votes
  ret void
}

define internal void @run_grid() {
entry:
  %first = load i64, ptr @first_turn
  %end = load i64, ptr @end_turn
  %blocks = load i64, ptr @blocks
  %shared = load ptr, ptr @shared
  %shared_bytes = load i64, ptr @shared_bytes
  %cooperative = load i64, ptr @cooperative
  %is_cooperative = icmp ne i64 %cooperative, 0
  %run_block = select i1 %is_cooperative, ptr @run_fibers, ptr @run_threads
  br label %block
block:
  %turn = phi i64 [%first, %entry], [%next, %block]
  %number = call i64 @in_turn(i64 %turn, i64 %blocks, i64 0)
  store i64 %number, ptr @block
  store i64 %turn, ptr @direction
  call void @next_epoch()
  call void @llvm.memset.p0.i64(ptr %shared, i8 -1, i64 %shared_bytes, i1 false)  ; a NaN in every float type
  call void %run_block()
  %next = add i64 %turn, 1
  %more = icmp ult i64 %next, %end
  br i1 %more, label %block, label %done
done:
  call void @finish(i64 0, i64 0, i64 0)
  unreachable
}

define internal void @call_kernel() alwaysinline {
  %kernel = load ptr, ptr @kernel
  %regions = load ptr, ptr @regions
  call void %kernel(ptr %regions)
  call void @require_no_copies()
  ret void
}

; Threads that never wait need no fibers.
define internal void @run_threads() {
entry:
  %threads = load i64, ptr @threads
  %direction = load i64, ptr @direction
  br label %thread
thread:
  %turn = phi i64 [0, %entry], [%next, %thread]
  %number = call i64 @in_turn(i64 %turn, i64 %threads, i64 %direction)
  store i64 %number, ptr @thread
  call void @call_kernel()
  %next = add i64 %turn, 1
  %more = icmp ult i64 %next, %threads
  br i1 %more, label %thread, label %done
done:
  ret void
}

define internal void @run_fibers() {
entry:
  %threads = load i64, ptr @threads
  %padded = add i64 %threads, 31
  %warps = lshr i64 %padded, 5
  br label %create
create:
  %slot = phi i64 [0, %entry], [%next_slot, %create]
  %fiber = call ptr @new_fiber(i64 %slot, ptr @live)
  %fiber_at = getelementptr ptr, ptr @fibers, i64 %slot
  store ptr %fiber, ptr %fiber_at
  %next_slot = add i64 %slot, 1
  %more_slots = icmp ult i64 %next_slot, %threads
  br i1 %more_slots, label %create, label %phase
phase:
  %site = call i64 @until_all_stop(ptr @run_warp, i64 0, i64 %warps)
  call void @next_epoch()
  %at_barrier = icmp ne i64 %site, 0
  br i1 %at_barrier, label %phase, label %done
done:
  ret void
}

; To its next barrier or its end, so that it gets as far ahead of the others as a GPU could let it.
define internal i64 @run_warp(i64 %warp) {
entry:
  %threads = load i64, ptr @threads
  %first = shl i64 %warp, 5
  %left = sub i64 %threads, %first
  %lanes = call i64 @llvm.umin.i64(i64 %left, i64 32)
  br label %step
step:
  %site = call i64 @until_all_stop(ptr @resume, i64 %first, i64 %lanes)
  %within_warp = icmp slt i64 %site, 0
  br i1 %within_warp, label %work, label %done
work:
  %work_of_warp = load ptr, ptr @warp_work
  call void %work_of_warp()
  br label %step
done:
  ret i64 %site
}

; Runs each of some warps or lanes, and gives the one site that they stopped at.
define internal i64 @until_all_stop(ptr %run, i64 %first, i64 %count) alwaysinline {
entry:
  %direction = load i64, ptr @direction
  br label %one
one:
  %turn = phi i64 [0, %entry], [%next, %one]
  %earlier = phi i64 [0, %entry], [%site, %one]
  %place = call i64 @in_turn(i64 %turn, i64 %count, i64 %direction)
  %number = add i64 %first, %place
  %site = call i64 %run(i64 %number)
  %is_first = icmp eq i64 %turn, 0
  %is_same = icmp eq i64 %site, %earlier
  %together = or i1 %is_first, %is_same
  call void @require(i1 %together, i64 3, i64 %site, i64 %earlier)
  %next = add i64 %turn, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %one, label %done
done:
  ret i64 %site
}

define internal i64 @resume(i64 %thread) alwaysinline {
  store i64 %thread, ptr @thread
  %fiber_at = getelementptr ptr, ptr @fibers, i64 %thread
  %fiber = load ptr, ptr %fiber_at
  call void @switch_fiber(ptr @scheduler, ptr %fiber)
  %site = load i64, ptr @stopped_at
  ret i64 %site
}

define internal void @live() {
  call void @call_kernel()
  call void @emulator_stop(i64 0)
  unreachable
}

; Waits for the other lanes, and for %work to be called once for them all.
define internal void @meet_warp(i64 %site, ptr %work) alwaysinline {
  store ptr %work, ptr @warp_work
  %negative = sub i64 0, %site
  call void @emulator_stop(i64 %negative)
  ret void
}

define void @emulator_stop(i64 %site) alwaysinline {
  store i64 %site, ptr @stopped_at
  %thread = load i64, ptr @thread
  %fiber_at = getelementptr ptr, ptr @fibers, i64 %thread
  %scheduler = load ptr, ptr @scheduler
  call void @switch_fiber(ptr %fiber_at, ptr %scheduler)
  ret void
}
