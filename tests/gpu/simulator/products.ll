; `wgmma`. Hardware may read the operands at any time from the instruction to the wait that covers
; it, so both count as reads. `ptxas` reports a use of the sums before that wait.

; A descriptor, its lines, whether they lie side by side, and its group.
%Reading = type {i64, i64, i1, i64}
; How many operands a thread has begun and finished reading, and how many groups it has committed.
@readings = internal global [1024 x [64 x %Reading]] zeroinitializer
@reading_counts = internal global [1024 x %Counts] zeroinitializer

define internal ptr @reading_count(i64 %which) alwaysinline {
  %thread = load i64, ptr @sim.thread
  %at = getelementptr [3 x i64], ptr @reading_counts, i64 %thread, i64 %which
  ret ptr %at
}

define internal ptr @reading(i64 %number) alwaysinline {
  %thread = load i64, ptr @sim.thread
  %slot = and i64 %number, 63
  %at = getelementptr [64 x %Reading], ptr @readings, i64 %thread, i64 %slot
  ret ptr %at
}

define void @sim.forget_products() {
  %counts = call ptr @reading_count(i64 0)
  store %Counts zeroinitializer, ptr %counts
  %thread = load i64, ptr @sim.thread
  %fence = getelementptr i32, ptr @published, i64 %thread
  store i32 0, ptr %fence
  ret void
}

define internal i64 @field(i64 %descriptor, i64 %bit) alwaysinline {
  %shifted = lshr i64 %descriptor, %bit
  %chunks = and i64 %shifted, 16383
  %bytes = shl i64 %chunks, 4
  ret i64 %bytes
}

; Where an element lies, with the swizzle of 128 bytes or with none.
define internal i64 @element_address(i64 %descriptor, i1 %turned, i64 %line, i64 %term) alwaysinline {
  %start = call i64 @field(i64 %descriptor, i64 0)
  %leading = call i64 @field(i64 %descriptor, i64 16)
  %stride = call i64 @field(i64 %descriptor, i64 32)
  %mode = lshr i64 %descriptor, 62
  %swizzled = icmp eq i64 %mode, 1
  %span_bits = select i1 %swizzled, i64 7, i64 4
  %row = select i1 %turned, i64 %term, i64 %line
  %column = select i1 %turned, i64 %line, i64 %term
  %plain = xor i1 %swizzled, true
  %swapped = and i1 %turned, %plain
  %group_step = select i1 %swapped, i64 %leading, i64 %stride
  %strip_step = select i1 %swapped, i64 %stride, i64 %leading
  %group = lshr i64 %row, 3
  %in_group = and i64 %row, 7
  %byte = shl i64 %column, 1
  %strip = lshr i64 %byte, %span_bits
  %strip_start = shl i64 %strip, %span_bits
  %in_strip = sub i64 %byte, %strip_start
  %to_group = mul i64 %group, %group_step
  %to_strip = mul i64 %strip, %strip_step
  %to_row = shl i64 %in_group, %span_bits
  %at_group = add i64 %start, %to_group
  %at_strip = add i64 %at_group, %to_strip
  %at_row = add i64 %at_strip, %to_row
  %offset = add i64 %at_row, %in_strip
  %high = lshr i64 %offset, 3
  %pattern = and i64 %high, 112
  %flips = select i1 %swizzled, i64 %pattern, i64 0
  %moved = xor i64 %offset, %flips
  %base = load i64, ptr @sim.base
  %address = add i64 %base, %moved
  ret i64 %address
}

; The 16 terms of a line, as bits.
define <16 x i16> @sim.operand_line(i64 %descriptor, i1 %turned, i64 %line) {
entry:
  br label %element
element:
  %term = phi i64 [0, %entry], [%next, %element]
  %before = phi <16 x i16> [poison, %entry], [%terms, %element]
  %address = call i64 @element_address(i64 %descriptor, i1 %turned, i64 %line, i64 %term)
  %at = inttoptr i64 %address to ptr
  %bits = load i16, ptr %at
  %terms = insertelement <16 x i16> %before, i16 %bits, i64 %term
  %next = add i64 %term, 1
  %more = icmp ult i64 %next, 16
  br i1 %more, label %element, label %done
done:
  ret <16 x i16> %terms
}

; The threads of the warpgroup each check some of the operand's chunks.
define internal void @check_operand(%Reading %reading) {
entry:
  %descriptor = extractvalue %Reading %reading, 0
  %lines = extractvalue %Reading %reading, 1
  %turned = extractvalue %Reading %reading, 2
  %site = load i64, ptr @sim.site
  %thread = load i64, ptr @sim.thread
  %first = and i64 %thread, 127
  %chunks = shl i64 %lines, 1
  br label %test
test:
  %chunk = phi i64 [%first, %entry], [%next, %check]
  %more = icmp ult i64 %chunk, %chunks
  br i1 %more, label %check, label %done
check:
  %half = lshr i64 %chunk, 1
  %eighth = and i64 %half, -8
  %line = select i1 %turned, i64 %eighth, i64 %half
  %odd = shl i64 %chunk, 3
  %place = select i1 %turned, i64 %chunk, i64 %odd
  %term = and i64 %place, 15
  %address = call i64 @element_address(i64 %descriptor, i1 %turned, i64 %line, i64 %term)
  call void @sim.check(i64 %address, i64 16, i64 16, i64 3, i64 READ, i64 %site)
  call void @require_published(i64 %address, i64 %site)
  %next = add i64 %chunk, 128
  br label %test
done:
  ret void
}

define void @sim.begin_reading(i64 %descriptor, i1 %turned, i64 %lines) {
  %site = load i64, ptr @sim.site
  %mode = lshr i64 %descriptor, 46
  %other_modes = and i64 %mode, -65537
  %unknown = icmp ne i64 %other_modes, 0
  call void @sim.forbid(i1 %unknown, i64 UNKNOWN_DESCRIPTOR, i64 %site)
  %counts_at = call ptr @reading_count(i64 0)
  %counts = load %Counts, ptr %counts_at
  %begun = extractvalue %Counts %counts, 0
  %finished = extractvalue %Counts %counts, 1
  %group = extractvalue %Counts %counts, 2
  %pending = sub i64 %begun, %finished
  %full = icmp eq i64 %pending, 64
  call void @sim.forbid(i1 %full, i64 TOO_MANY_PRODUCTS, i64 %site)
  %next = add i64 %begun, 1
  store i64 %next, ptr %counts_at
  %with_descriptor = insertvalue %Reading poison, i64 %descriptor, 0
  %with_lines = insertvalue %Reading %with_descriptor, i64 %lines, 1
  %with_turned = insertvalue %Reading %with_lines, i1 %turned, 2
  %record = insertvalue %Reading %with_turned, i64 %group, 3
  %at = call ptr @reading(i64 %begun)
  store %Reading %record, ptr %at
  call void @check_operand(%Reading %record)
  ret void
}

define void @sim.commit_products() {
  %groups_at = call ptr @reading_count(i64 2)
  %groups = load i64, ptr %groups_at
  %next = add i64 %groups, 1
  store i64 %next, ptr %groups_at
  ret void
}

; Finishes the thread's committed groups, but for the `spared` newest.
define void @sim.await_products(i64 %spared) {
entry:
  %counts_at = call ptr @reading_count(i64 0)
  %counts = load %Counts, ptr %counts_at
  %begun = extractvalue %Counts %counts, 0
  %finished = extractvalue %Counts %counts, 1
  %groups = extractvalue %Counts %counts, 2
  %first_spared = sub i64 %groups, %spared
  br label %test
test:
  %number = phi i64 [%finished, %entry], [%next, %finish]
  %at = call ptr @reading(i64 %number)
  %record = load %Reading, ptr %at
  %group = extractvalue %Reading %record, 3
  %pending = icmp ult i64 %number, %begun
  %awaited = icmp slt i64 %group, %first_spared
  %due = and i1 %pending, %awaited
  br i1 %due, label %finish, label %done
finish:
  call void @check_operand(%Reading %record)
  %next = add i64 %number, 1
  br label %test
done:
  %finished_at = call ptr @reading_count(i64 1)
  store i64 %number, ptr %finished_at
  ret void
}

; For each thread, the clock at its last `fence.proxy.async`.
@published = internal global [1024 x i32] zeroinitializer

define void @sim.publish_writes() {
  %thread = load i64, ptr @sim.thread
  %at = getelementptr i32, ptr @published, i64 %thread
  %now = call i32 @tick()
  store i32 %now, ptr %at
  ret void
}

define internal void @require_published(i64 %address, i64 %site) {
  %base = load i64, ptr @sim.base
  %offset = sub i64 %address, %base
  %writes = load ptr, ptr @sim.writes
  %stamp_at = getelementptr i32, ptr %writes, i64 %offset
  %stamp = load i32, ptr %stamp_at
  %writer = and i32 %stamp, 1023
  %fence_at = getelementptr i32, ptr @published, i32 %writer
  %fence = load i32, ptr %fence_at
  %late = icmp ugt i32 %stamp, %fence
  call void @sim.forbid(i1 %late, i64 UNPUBLISHED_WRITE, i64 %site)
  ret void
}
