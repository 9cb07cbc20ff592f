; The decisions that control.py puts in a CallList. Each returns how many rows to move on by.
; A loop also ends when another thread sets the word at %stop.

define i64 @always(i64 %rows) {
  ret i64 %rows
}

define i64 @on_flag(ptr %flag, ptr %stop, i64 %if_set, i64 %otherwise) {
  %byte = load i8, ptr %flag
  %is_set = icmp ne i8 %byte, 0
  %stopped = load atomic i32, ptr %stop monotonic, align 4
  %may_run = icmp eq i32 %stopped, 0
  %goes_on = and i1 %is_set, %may_run
  %rows = select i1 %goes_on, i64 %if_set, i64 %otherwise
  ret i64 %rows
}

; %turns counts the turns that have begun.
define i64 @on_count(ptr %turns, i64 %trips, ptr %stop, i64 %if_more, i64 %otherwise) {
  %begun = load i64, ptr %turns
  %next = add i64 %begun, 1
  store i64 %next, ptr %turns
  %has_more = icmp ult i64 %begun, %trips
  %stopped = load atomic i32, ptr %stop monotonic, align 4
  %may_run = icmp eq i32 %stopped, 0
  %goes_on = and i1 %has_more, %may_run
  %rows = select i1 %goes_on, i64 %if_more, i64 %otherwise
  ret i64 %rows
}

; True takes the first branch, and false the second.
define i64 @on_predicate(ptr %predicate, i64 %last, ptr %starts) {
  %byte = load i8, ptr %predicate
  %is_false = icmp eq i8 %byte, 0
  %index = zext i1 %is_false to i64
  %branch = call i64 @llvm.umin.i64(i64 %index, i64 %last)
  %at = getelementptr i64, ptr %starts, i64 %branch
  %rows = load i64, ptr %at
  ret i64 %rows
}

; Without its sign, a negative index is out of range like any other, and takes the last branch.
define i64 @on_index(ptr %at_index, i64 %last, ptr %starts) {
  %word = load i32, ptr %at_index, align 1
  %index = zext i32 %word to i64
  %branch = call i64 @llvm.umin.i64(i64 %index, i64 %last)
  %at = getelementptr i64, ptr %starts, i64 %branch
  %rows = load i64, ptr %at
  ret i64 %rows
}

declare i64 @llvm.umin.i64(i64, i64)
