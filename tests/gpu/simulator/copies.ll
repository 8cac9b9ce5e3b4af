; `cp.async`. Hardware may write at any time from the instruction to the wait that covers it, so the
; destination is written twice: with poison at the start, and with the data at the end.

; The data, where it goes, its size, and its group.
%Copy = type {[16 x i8], i64, i64, i64}
; How many copies a thread has started and finished, and how many groups it has committed.
%Counts = type {i64, i64, i64}
@copies = internal global [1024 x [256 x %Copy]] zeroinitializer
@counts = internal global [1024 x %Counts] zeroinitializer

define internal ptr @count(i64 %which) alwaysinline {
  %thread = load i64, ptr @sim.thread
  %at = getelementptr [3 x i64], ptr @counts, i64 %thread, i64 %which
  ret ptr %at
}

define internal ptr @copy(i64 %number) alwaysinline {
  %thread = load i64, ptr @sim.thread
  %slot = and i64 %number, 255
  %at = getelementptr [256 x %Copy], ptr @copies, i64 %thread, i64 %slot
  ret ptr %at
}

define void @sim.forget_copies() {
  %counts = call ptr @count(i64 0)
  store %Counts zeroinitializer, ptr %counts
  ret void
}

; Copies `read` bytes, and zeros up to `bytes`. Both addresses must be aligned, even to read nothing.
define void @sim.start_copy(i64 %to, i64 %from, i64 %bytes, i64 %read) {
entry:
  %site = load i64, ptr @sim.site
  %too_long = icmp ugt i64 %read, %bytes
  call void @sim.forbid(i1 %too_long, i64 COPY_TOO_LONG, i64 %site)
  %excess = urem i64 %from, %bytes
  %aligned = icmp eq i64 %excess, 0
  br i1 %aligned, label %start, label %misaligned
misaligned:
  call void @sim.fail(i64 MISALIGNED, i64 %site, i64 %from, i64 %bytes)
  unreachable
start:
  call void @sim.check(i64 %from, i64 %read, i64 %bytes, i64 1, i64 READ, i64 %site)
  call void @sim.check(i64 %to, i64 %bytes, i64 %bytes, i64 3, i64 WRITE, i64 %site)
  %counts_at = call ptr @count(i64 0)
  %counts = load %Counts, ptr %counts_at
  %started = extractvalue %Counts %counts, 0
  %finished = extractvalue %Counts %counts, 1
  %group = extractvalue %Counts %counts, 2
  %pending = sub i64 %started, %finished
  %full = icmp eq i64 %pending, 256
  call void @sim.forbid(i1 %full, i64 TOO_MANY_COPIES, i64 %site)
  %next = add i64 %started, 1
  store i64 %next, ptr %counts_at
  %with_to = insertvalue %Copy zeroinitializer, i64 %to, 1
  %with_bytes = insertvalue %Copy %with_to, i64 %bytes, 2
  %record = insertvalue %Copy %with_bytes, i64 %group, 3
  %copy = call ptr @copy(i64 %started)
  store %Copy %record, ptr %copy
  %source = inttoptr i64 %from to ptr
  call void @llvm.memcpy.p0.p0.i64(ptr %copy, ptr %source, i64 %read, i1 false)
  %destination = inttoptr i64 %to to ptr
  call void @llvm.memset.p0.i64(ptr %destination, i8 POISON, i64 %bytes, i1 false)
  ret void
}

define void @sim.commit_copies() {
  %groups_at = call ptr @count(i64 2)
  %groups = load i64, ptr %groups_at
  %next = add i64 %groups, 1
  store i64 %next, ptr %groups_at
  ret void
}

; Finishes the thread's committed groups, but for the `spared` newest.
define void @sim.await_copies(i64 %spared) {
entry:
  %site = load i64, ptr @sim.site
  %counts_at = call ptr @count(i64 0)
  %counts = load %Counts, ptr %counts_at
  %started = extractvalue %Counts %counts, 0
  %finished = extractvalue %Counts %counts, 1
  %groups = extractvalue %Counts %counts, 2
  %first_spared = sub i64 %groups, %spared
  br label %test
test:
  %number = phi i64 [%finished, %entry], [%next, %finish]
  %copy = call ptr @copy(i64 %number)
  %record = load %Copy, ptr %copy
  %group = extractvalue %Copy %record, 3
  %pending = icmp ult i64 %number, %started
  %awaited = icmp slt i64 %group, %first_spared
  %due = and i1 %pending, %awaited
  br i1 %due, label %finish, label %done
finish:
  %to = extractvalue %Copy %record, 1
  %bytes = extractvalue %Copy %record, 2
  call void @sim.check(i64 %to, i64 %bytes, i64 %bytes, i64 3, i64 WRITE, i64 %site)
  %destination = inttoptr i64 %to to ptr
  call void @llvm.memcpy.p0.p0.i64(ptr %destination, ptr %copy, i64 %bytes, i1 false)
  %next = add i64 %number, 1
  br label %test
done:
  %finished_at = call ptr @count(i64 1)
  store i64 %number, ptr %finished_at
  ret void
}
