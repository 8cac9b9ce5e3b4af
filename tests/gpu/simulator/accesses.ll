; Checks each access to memory, finds races in shared memory, and delays asynchronous copies.

; An entry for each granule of the address space (see memory.py): what may be accessed, by whom.
%Granule = type {i64, i64, i64}
@sim.base = global i64 0
@sim.granules = global ptr null
@sim.device = global i64 0
; Shared arrays take the first granules, one each.
@sim.shared_arrays = global i64 0

; `space` is LLVM's: 0 is generic, 1 global and 3 shared. `effect` is READ, WRITE or ATOMIC.
define void @sim.check(i64 %address, i64 %bytes, i64 %alignment, i64 %space, i64 %effect, i64 %site) {
entry:
  %nothing = icmp eq i64 %bytes, 0
  br i1 %nothing, label %done, label %locate
locate:
  %base = load i64, ptr @sim.base
  %offset = sub i64 %address, %base
  %index = lshr i64 %offset, GRANULE_BITS
  %mapped = icmp ult i64 %index, GRANULES
  br i1 %mapped, label %bounds, label %outside
bounds:
  %granules = load ptr, ptr @sim.granules
  %granule_at = getelementptr %Granule, ptr %granules, i64 %index
  %granule = load %Granule, ptr %granule_at
  %start = extractvalue %Granule %granule, 0
  %end = extractvalue %Granule %granule, 1
  %owner = extractvalue %Granule %granule, 2
  %last = add i64 %address, %bytes
  %from_start = icmp uge i64 %address, %start
  %to_end = icmp ule i64 %last, %end
  %inside = and i1 %from_start, %to_end
  br i1 %inside, label %align, label %outside
align:
  %low_bits = sub i64 %alignment, 1
  %excess = and i64 %address, %low_bits
  %aligned = icmp eq i64 %excess, 0
  br i1 %aligned, label %classify, label %misaligned
classify:
  %is_shared = icmp eq i64 %owner, OWNER_BLOCK
  br i1 %is_shared, label %shared, label %global
global:
  %device = load i64, ptr @sim.device
  %own = icmp eq i64 %owner, %device
  %common = icmp eq i64 %owner, OWNER_ANY
  %reachable = or i1 %own, %common
  %not_as_shared = icmp ne i64 %space, 3
  %allowed = and i1 %reachable, %not_as_shared
  br i1 %allowed, label %timely, label %foreign
timely:
  %flag = call ptr @early_flag()
  %is_early = load i1, ptr %flag
  br i1 %is_early, label %early, label %done
early:
  call void @sim.fail(i64 EARLY_ACCESS, i64 %site, i64 %address, i64 %bytes)
  unreachable
shared:
  %as_global = icmp eq i64 %space, 1
  br i1 %as_global, label %foreign, label %track
track:
  call void @track(i64 %offset, i64 %bytes, i64 %effect, i64 %site)
  ret void
outside:
  call void @sim.fail(i64 OUT_OF_BOUNDS, i64 %site, i64 %address, i64 %bytes)
  unreachable
misaligned:
  call void @sim.fail(i64 MISALIGNED, i64 %site, i64 %address, i64 %alignment)
  unreachable
foreign:
  call void @sim.fail(i64 WRONG_MEMORY, i64 %site, i64 %address, i64 %bytes)
  unreachable
done:
  ret void
}

; A kernel that overlaps the previous one may not touch global memory until it has waited for that.
@sim.overlaps = global i64 0
@early = internal global [1024 x i1] zeroinitializer

define internal ptr @early_flag() alwaysinline {
  %thread = load i64, ptr @sim.thread
  %flag = getelementptr i1, ptr @early, i64 %thread
  ret ptr %flag
}

define void @sim.begin_early() {
  %overlaps = load i64, ptr @sim.overlaps
  %is_early = icmp ne i64 %overlaps, 0
  %flag = call ptr @early_flag()
  store i1 %is_early, ptr %flag
  ret void
}

define void @sim.await_predecessor() {
  %flag = call ptr @early_flag()
  store i1 false, ptr %flag
  ret void
}

; Races. Each shared byte has a stamp for a write and one for a read: the clock, plus the thread in
; the low ten bits. Two writes are no race here, since threads often store the same value.
@sim.writes = global ptr null
@sim.reads = global ptr null
@clock = internal global i32 0
@block_ordered = internal global i32 0
@warp_began = internal global i32 0
@warp_ordered = internal global i32 0

define internal i32 @tick() {
  %before = load i32, ptr @clock
  %now = add i32 %before, 1024
  store i32 %now, ptr @clock
  ret i32 %now
}

define void @sim.order_block() {
  %now = call i32 @tick()
  store i32 %now, ptr @block_ordered
  ret void
}

define void @sim.begin_warp() {
  %now = call i32 @tick()
  store i32 %now, ptr @warp_began
  store i32 %now, ptr @warp_ordered
  ret void
}

define void @sim.order_warp() {
  %now = call i32 @tick()
  store i32 %now, ptr @warp_ordered
  ret void
}

define internal <16 x i32> @splat(i32 %value) alwaysinline {
  %one = insertelement <1 x i32> poison, i32 %value, i32 0
  %all = shufflevector <1 x i32> %one, <1 x i32> poison, <16 x i32> zeroinitializer
  ret <16 x i32> %all
}

define internal <16 x i32> @splat_of(ptr %word) alwaysinline {
  %value = load i32, ptr %word
  %all = call <16 x i32> @splat(i32 %value)
  ret <16 x i32> %all
}

; Which stamps are another thread's, with no barrier of the block or of this warp since.
define internal <16 x i1> @concurrent(<16 x i32> %stamps) alwaysinline {
  %block_ordered = call <16 x i32> @splat_of(ptr @block_ordered)
  %warp_began = call <16 x i32> @splat_of(ptr @warp_began)
  %warp_ordered = call <16 x i32> @splat_of(ptr @warp_ordered)
  %thread = call <16 x i32> @splat_of(ptr @sim.thread)
  %this_phase = icmp uge <16 x i32> %stamps, %block_ordered
  %other_warp = icmp ult <16 x i32> %stamps, %warp_began
  %recent = icmp uge <16 x i32> %stamps, %warp_ordered
  %unordered = or <16 x i1> %other_warp, %recent
  %threads = and <16 x i32> %stamps, splat (i32 1023)
  %other_thread = icmp ne <16 x i32> %threads, %thread
  %open = and <16 x i1> %this_phase, %unordered
  %result = and <16 x i1> %open, %other_thread
  ret <16 x i1> %result
}

define internal void @track(i64 %offset, i64 %bytes, i64 %effect, i64 %site) noinline {
entry:
  %writing = icmp eq i64 %effect, WRITE
  %writes = load ptr, ptr @sim.writes
  %reads = load ptr, ptr @sim.reads
  %alike = select i1 %writing, ptr %writes, ptr %reads
  %opposed = select i1 %writing, ptr %reads, ptr %writes
  %clock = call <16 x i32> @splat_of(ptr @clock)
  %thread = call <16 x i32> @splat_of(ptr @sim.thread)
  %stamp = or <16 x i32> %clock, %thread
  %atomic = icmp eq i64 %effect, ATOMIC
  br i1 %atomic, label %done, label %chunk
chunk:
  %covered = phi i64 [0, %entry], [%next, %record]
  %at = add i64 %offset, %covered
  %left = sub i64 %bytes, %covered
  %narrow = trunc i64 %left to i32
  %limit = call <16 x i32> @splat(i32 %narrow)
  %steps = call <16 x i32> @llvm.stepvector.v16i32()
  %touched = icmp slt <16 x i32> %steps, %limit
  %opposed_at = getelementptr i32, ptr %opposed, i64 %at
  %theirs = load <16 x i32>, ptr %opposed_at, align 4
  %concurrent = call <16 x i1> @concurrent(<16 x i32> %theirs)
  %racing = and <16 x i1> %concurrent, %touched
  %races = bitcast <16 x i1> %racing to i16
  %safe = icmp eq i16 %races, 0
  br i1 %safe, label %record, label %fail
record:
  ; A concurrent stamp stays: it conflicts with all that this thread does next.
  %alike_at = getelementptr i32, ptr %alike, i64 %at
  %old = load <16 x i32>, ptr %alike_at, align 4
  %kept = call <16 x i1> @concurrent(<16 x i32> %old)
  %newest = select <16 x i1> %kept, <16 x i32> %old, <16 x i32> %stamp
  %new = select <16 x i1> %touched, <16 x i32> %newest, <16 x i32> %old
  store <16 x i32> %new, ptr %alike_at, align 4
  %next = add i64 %covered, 16
  %more = icmp ult i64 %next, %bytes
  br i1 %more, label %chunk, label %done
fail:
  %byte = call i16 @llvm.cttz.i16(i16 %races, i1 true)
  %rival_at = getelementptr i32, ptr %opposed_at, i16 %byte
  %rival_stamp = load i32, ptr %rival_at
  %rival = and i32 %rival_stamp, 1023
  %wide = zext i32 %rival to i64
  %base = load i64, ptr @sim.base
  %address = add i64 %base, %at
  call void @sim.fail(i64 RACE, i64 %site, i64 %address, i64 %wide)
  unreachable
done:
  ret void
}

; Gives a block shared memory that is poisoned, and that no thread has touched.
define void @sim.reset_shared() {
entry:
  store i32 0, ptr @clock
  call void @sim.order_block()
  call void @sim.begin_warp()
  %count = load i64, ptr @sim.shared_arrays
  %granules = load ptr, ptr @sim.granules
  %base = load i64, ptr @sim.base
  %writes = load ptr, ptr @sim.writes
  %reads = load ptr, ptr @sim.reads
  br label %test
test:
  %index = phi i64 [0, %entry], [%next, %array]
  %more = icmp ult i64 %index, %count
  br i1 %more, label %array, label %done
array:
  %granule_at = getelementptr %Granule, ptr %granules, i64 %index
  %granule = load %Granule, ptr %granule_at
  %start = extractvalue %Granule %granule, 0
  %end = extractvalue %Granule %granule, 1
  %bytes = sub i64 %end, %start
  %memory = inttoptr i64 %start to ptr
  call void @llvm.memset.p0.i64(ptr %memory, i8 POISON, i64 %bytes, i1 false)
  %offset = sub i64 %start, %base
  %stamp_bytes = shl i64 %bytes, 2
  %writes_at = getelementptr i32, ptr %writes, i64 %offset
  call void @llvm.memset.p0.i64(ptr %writes_at, i8 0, i64 %stamp_bytes, i1 false)
  %reads_at = getelementptr i32, ptr %reads, i64 %offset
  call void @llvm.memset.p0.i64(ptr %reads_at, i8 0, i64 %stamp_bytes, i1 false)
  %next = add i64 %index, 1
  br label %test
done:
  ret void
}
