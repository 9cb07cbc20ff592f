; cp.async. This is one module with scheduler.ll.
;
; A copy happens as late as it may: at the wait that covers its group. Until then its target is poisoned, so that any
; access of it is a fault. So each 16 bytes of shared memory await at most one copy, and have one record for it.

%Copy = type {ptr, ptr, i64, ptr, i64}  ; next in its thread's list, source (null for zeros), group, target, site

@copies = global ptr null          ; Python sets it. A record whose site is 0 is free
@newest_copy = internal global [1024 x ptr] zeroinitializer
@open_group = internal global [1024 x i64] zeroinitializer  ; how many groups each thread has committed

; The read of the source is checked and counted under the negative of the site.
define void @emulator_copy(i64 %site, ptr %target, i64 %target_region, ptr %source, i64 %source_region, i32 %bytes) {
entry:
  %source_site = sub i64 0, %site
  %reads = icmp ne i32 %bytes, 0
  br i1 %reads, label %bounds, label %start
bounds:
  call void @check(ptr %source, i64 %source_region, i64 16, i64 16, i64 %source_site)
  br label %start
start:
  %from = select i1 %reads, ptr %source, ptr null
  call void @record(ptr %from, i64 %source_site)
  call void @emulator_shared(ptr %target, i64 %target_region, i64 16, i64 16, i64 %site, i64 1)
  %thread = load i64, ptr @thread
  call void @touch_shared(ptr %target, i64 16, i64 %site, i64 0, i64 %thread)  ; it races with others' writes too
  %newest_at = getelementptr ptr, ptr @newest_copy, i64 %thread
  %open_at = getelementptr i64, ptr @open_group, i64 %thread
  %older = load ptr, ptr %newest_at
  %group = load i64, ptr %open_at
  %with_next = insertvalue %Copy poison, ptr %older, 0
  %with_source = insertvalue %Copy %with_next, ptr %from, 1
  %with_group = insertvalue %Copy %with_source, i64 %group, 2
  %with_target = insertvalue %Copy %with_group, ptr %target, 3
  %copy = insertvalue %Copy %with_target, i64 %site, 4
  %offset = call i64 @offset_in_shared(ptr %target)
  %copy_at = call ptr @copy_into(i64 %offset)
  store %Copy %copy, ptr %copy_at
  store ptr %copy_at, ptr %newest_at
  ret void
}

define void @emulator_commit() {
  %thread = load i64, ptr @thread
  %open_at = getelementptr i64, ptr @open_group, i64 %thread
  %group = load i64, ptr %open_at
  %next = add i64 %group, 1
  store i64 %next, ptr %open_at
  ret void
}

; The bytes count as written now, so other threads need a barrier after the wait.
define void @emulator_wait(i32 %pending) {
entry:
  %thread = load i64, ptr @thread
  %newest_at = getelementptr ptr, ptr @newest_copy, i64 %thread
  %open_at = getelementptr i64, ptr @open_group, i64 %thread
  %open = load i64, ptr %open_at
  %spared = zext i32 %pending to i64
  %oldest_spared = sub i64 %open, %spared
  br label %follow
follow:
  %link = phi ptr [%newest_at, %entry], [%copy_at, %look], [%link, %arrive]
  %copy_at = load ptr, ptr %link
  %at_end = icmp eq ptr %copy_at, null
  br i1 %at_end, label %done, label %look
look:
  %copy = load %Copy, ptr %copy_at
  %group = extractvalue %Copy %copy, 2
  %due = icmp slt i64 %group, %oldest_spared
  br i1 %due, label %arrive, label %follow
arrive:
  %older = extractvalue %Copy %copy, 0
  %source = extractvalue %Copy %copy, 1
  %target = extractvalue %Copy %copy, 3
  %site = extractvalue %Copy %copy, 4
  store ptr %older, ptr %link
  store %Copy zeroinitializer, ptr %copy_at
  call void @touch_shared(ptr %target, i64 16, i64 %site, i64 1, i64 %thread)
  %is_fill = icmp eq ptr %source, null
  %from = select i1 %is_fill, ptr @zeros, ptr %source
  call void @llvm.memcpy.p0.p0.i64(ptr %target, ptr %from, i64 16, i1 false)
  br label %follow
done:
  ret void
}

@zeros = internal constant [16 x i8] zeroinitializer

define internal ptr @copy_into(i64 %offset) alwaysinline {
  %copies = load ptr, ptr @copies
  %number = lshr i64 %offset, 4
  %copy_at = getelementptr %Copy, ptr %copies, i64 %number
  ret ptr %copy_at
}

; No copy may be on its way to the shared bytes from %first up to %end.
define internal void @require_arrived(i64 %first, i64 %end, i64 %site) alwaysinline {
entry:
  %start = and i64 %first, -16
  br label %chunk
chunk:
  %at = phi i64 [%start, %entry], [%next, %chunk]
  %copy_at = call ptr @copy_into(i64 %at)
  %copier_at = getelementptr %Copy, ptr %copy_at, i64 0, i32 4
  %copier = load i64, ptr %copier_at
  %free = icmp eq i64 %copier, 0
  call void @require(i1 %free, i64 6, i64 %site, i64 %copier)
  %next = add i64 %at, 16
  %more = icmp ult i64 %next, %end
  br i1 %more, label %chunk, label %done
done:
  ret void
}

; PTX does not say what becomes of a copy whose thread has ended, and the next block may get the same memory.
define internal void @require_no_copies() alwaysinline {
entry:
  %thread = load i64, ptr @thread
  %newest_at = getelementptr ptr, ptr @newest_copy, i64 %thread
  %copy_at = load ptr, ptr %newest_at
  %none = icmp eq ptr %copy_at, null
  br i1 %none, label %done, label %abandoned
abandoned:
  %site_at = getelementptr %Copy, ptr %copy_at, i64 0, i32 4
  %site = load i64, ptr %site_at
  call void @finish(i64 7, i64 %site, i64 0)
  unreachable
done:
  ret void
}

; Drops the copies that a launch leaves when it faults.
define internal void @forget_copies() {
  %copies = load ptr, ptr @copies
  %shared_bytes = load i64, ptr @shared_bytes
  %end = call ptr @copy_into(i64 %shared_bytes)
  %from = ptrtoint ptr %copies to i64
  %to = ptrtoint ptr %end to i64
  %size = sub i64 %to, %from
  call void @llvm.memset.p0.i64(ptr %copies, i8 0, i64 %size, i1 false)
  call void @llvm.memset.p0.i64(ptr @newest_copy, i8 0, i64 8192, i1 false)
  ret void
}
