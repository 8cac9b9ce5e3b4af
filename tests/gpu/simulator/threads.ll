; Runs a grid, one block at a time. A thread is a fiber that runs until it must wait for others.
;
; A warp goes as far as it can before the next one starts, and so does a lane within its warp. That
; is the schedule furthest from lockstep, so it shows most of what a missing barrier allows.

module asm ".text"
module asm ".macro suspend"
module asm "  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15"
module asm "  mov %rsp, (%rdi); mov %rsi, %rsp"
module asm ".endm"
module asm "sim.start: suspend; call *%rdx; ud2"
module asm "sim.switch: suspend"
module asm "  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; pop %rax; jmp *%rax"

; Both save the caller's context, then call a function on a new stack or resume another context.
declare hidden void @sim.start(ptr %save, ptr %stack, ptr %function)
declare hidden void @sim.switch(ptr %save, ptr %context)

; The launch, which Python fills in.
@sim.entry = global ptr null
@sim.parameters = global ptr null
@sim.grid = global [3 x i64] zeroinitializer
@sim.block = global [3 x i64] zeroinitializer
@sim.threads = global i64 0
@sim.blocks = global i64 0
@sim.synchronizes = global i64 0
@sim.backwards = global i64 0
@sim.stacks = global ptr null
@sim.stack_bytes = global i64 0

; What is running. A site is the number of a line of the kernel.
@sim.block_index = global i64 0
@sim.thread = global i64 0
@sim.site = global i64 0
; The kind of a fault (see faults.py), its site, and two numbers that describe it.
@sim.fault = global [4 x i64] zeroinitializer

; Lanes write to the outbox before an exchange, and find all that they wrote in the inbox after it.
@sim.outbox = global [1536 x i8] zeroinitializer, align 64
@sim.inbox = global [1536 x i8] zeroinitializer, align 64

@host = internal global ptr null
@scheduler = internal global ptr null
@contexts = internal global [1024 x ptr] zeroinitializer
@sites = internal global [32 x i64] zeroinitializer
@masks = internal global [32 x i32] zeroinitializer
; The lanes of the running warp that wait for an exchange, and the threads at a barrier.
@exchanging = internal global i32 0
@arrived = internal global i64 0
@barrier_site = internal global i64 0
@orders_memory = internal global i1 false

define void @sim.launch() {
  store i64 0, ptr @sim.fault
  %stack = call ptr @stack_of(i64 1024)
  call void @sim.start(ptr @host, ptr %stack, ptr @run_grid)
  ret void
}

; Abandons the launch.
define void @sim.fail(i64 %kind, i64 %site, i64 %first, i64 %second) cold noinline {
  store i64 %kind, ptr @sim.fault
  store i64 %site, ptr getelementptr (i64, ptr @sim.fault, i64 1)
  store i64 %first, ptr getelementptr (i64, ptr @sim.fault, i64 2)
  store i64 %second, ptr getelementptr (i64, ptr @sim.fault, i64 3)
  %host = load ptr, ptr @host
  call void @sim.switch(ptr @scheduler, ptr %host)
  unreachable
}

define void @sim.forbid(i1 %happened, i64 %kind, i64 %site) {
  br i1 %happened, label %fail, label %done
fail:
  call void @sim.fail(i64 %kind, i64 %site, i64 0, i64 0)
  unreachable
done:
  ret void
}

define i64 @sim.lane() alwaysinline {
  %thread = load i64, ptr @sim.thread
  %lane = and i64 %thread, 31
  ret i64 %lane
}

; Waits for the lanes of `mask`, which must all come to this site with this mask.
define void @sim.exchange(i32 %mask) {
  %lane = call i64 @sim.lane()
  %narrow = trunc i64 %lane to i32
  %bit = shl i32 1, %narrow
  %own = and i32 %mask, %bit
  %absent = icmp eq i32 %own, 0
  %site = load i64, ptr @sim.site
  call void @sim.forbid(i1 %absent, i64 DIVERGENT_WARP, i64 %site)
  %site_at = getelementptr i64, ptr @sites, i64 %lane
  store i64 %site, ptr %site_at
  %mask_at = getelementptr i32, ptr @masks, i64 %lane
  store i32 %mask, ptr %mask_at
  %before = load i32, ptr @exchanging
  %after = or i32 %before, %bit
  store i32 %after, ptr @exchanging
  call void @yield()
  ret void
}

define void @sim.warp_barrier(i32 %mask) {
  store i1 true, ptr @orders_memory
  call void @sim.exchange(i32 %mask)
  ret void
}

define void @sim.barrier() {
  %site = load i64, ptr @sim.site
  %others = load i64, ptr @arrived
  %their_site = load i64, ptr @barrier_site
  %late = icmp ne i64 %others, 0
  %elsewhere = icmp ne i64 %site, %their_site
  %divergent = and i1 %late, %elsewhere
  call void @sim.forbid(i1 %divergent, i64 DIVERGENT_BLOCK, i64 %site)
  store i64 %site, ptr @barrier_site
  %all = add i64 %others, 1
  store i64 %all, ptr @arrived
  call void @yield()
  ret void
}

define internal void @yield() alwaysinline {
  %thread = load i64, ptr @sim.thread
  %context = getelementptr ptr, ptr @contexts, i64 %thread
  %scheduler = load ptr, ptr @scheduler
  call void @sim.switch(ptr %context, ptr %scheduler)
  ret void
}

define internal ptr @stack_of(i64 %thread) {
  %stacks = load ptr, ptr @sim.stacks
  %bytes = load i64, ptr @sim.stack_bytes
  %next = add i64 %thread, 1
  %offset = mul i64 %next, %bytes
  %top = getelementptr i8, ptr %stacks, i64 %offset
  ret ptr %top
}

; Which of `count` things has its turn at `step`.
define internal i64 @in_order(i64 %step, i64 %count) {
  %flag = load i64, ptr @sim.backwards
  %backwards = icmp ne i64 %flag, 0
  %last = sub i64 %count, 1
  %mirrored = sub i64 %last, %step
  %index = select i1 %backwards, i64 %mirrored, i64 %step
  ret i64 %index
}

define internal void @run_kernel() {
  call void @sim.forget_copies()
  call void @sim.forget_products()
  call void @sim.begin_early()
  %entry = load ptr, ptr @sim.entry
  %parameters = load ptr, ptr @sim.parameters
  call void %entry(ptr %parameters)
  ret void
}

define internal void @run_fiber() {
  call void @run_kernel()
  call void @yield()
  unreachable
}

define internal void @run_grid() {
entry:
  %blocks = load i64, ptr @sim.blocks
  %threads = load i64, ptr @sim.threads
  %flag = load i64, ptr @sim.synchronizes
  %synchronizes = icmp ne i64 %flag, 0
  br label %block
block:
  %step = phi i64 [0, %entry], [%next, %finished]
  %index = call i64 @in_order(i64 %step, i64 %blocks)
  store i64 %index, ptr @sim.block_index
  call void @sim.reset_shared()
  br i1 %synchronizes, label %fibers, label %plain
fibers:
  call void @run_block(i64 %threads)
  br label %finished
plain:
  %turn = phi i64 [0, %block], [%next_turn, %plain]
  %thread = call i64 @in_order(i64 %turn, i64 %threads)
  store i64 %thread, ptr @sim.thread
  call void @run_kernel()
  %next_turn = add i64 %turn, 1
  %more_threads = icmp ult i64 %next_turn, %threads
  br i1 %more_threads, label %plain, label %finished
finished:
  %next = add i64 %step, 1
  %more = icmp ult i64 %next, %blocks
  br i1 %more, label %block, label %done
done:
  %host = load ptr, ptr @host
  call void @sim.switch(ptr @scheduler, ptr %host)
  unreachable
}

; A phase takes every thread to the next barrier, or every thread to its end.
define internal void @run_block(i64 %threads) {
entry:
  %padded = add i64 %threads, 31
  %warps = lshr i64 %padded, 5
  %bytes = shl i64 %threads, 3
  call void @llvm.memset.p0.i64(ptr @contexts, i8 0, i64 %bytes, i1 false)
  br label %phase
phase:
  store i64 0, ptr @arrived
  call void @sim.order_block()
  br label %warp
warp:
  %step = phi i64 [0, %phase], [%next, %warp]
  %index = call i64 @in_order(i64 %step, i64 %warps)
  call void @run_warp(i64 %index, i64 %threads)
  %next = add i64 %step, 1
  %more = icmp ult i64 %next, %warps
  br i1 %more, label %warp, label %stopped
stopped:
  %arrived = load i64, ptr @arrived
  %all = icmp eq i64 %arrived, %threads
  br i1 %all, label %phase, label %done
done:
  %some = icmp ne i64 %arrived, 0
  %site = load i64, ptr @barrier_site
  call void @sim.forbid(i1 %some, i64 DIVERGENT_BLOCK, i64 %site)
  ret void
}

define internal void @run_warp(i64 %warp, i64 %threads) {
entry:
  %first = shl i64 %warp, 5
  %left = sub i64 %threads, %first
  %count = call i64 @llvm.umin.i64(i64 %left, i64 32)
  %beyond = shl i64 -1, %count
  %wide = xor i64 %beyond, -1
  %present = trunc i64 %wide to i32
  store i32 0, ptr @exchanging
  store i1 false, ptr @orders_memory
  call void @sim.begin_warp()
  br label %round
round:
  %ready = phi i32 [%present, %entry], [%released, %exchange], [%released, %order]
  call void @run_lanes(i64 %first, i32 %ready)
  %waiting = load i32, ptr @exchanging
  %idle = icmp eq i32 %waiting, 0
  br i1 %idle, label %done, label %exchange
exchange:
  %released = call i32 @complete_group(i64 %first, i32 %waiting)
  %still = xor i32 %waiting, %released
  store i32 %still, ptr @exchanging
  call void @llvm.memcpy.p0.p0.i64(ptr @sim.inbox, ptr @sim.outbox, i64 1536, i1 false)
  %orders = load i1, ptr @orders_memory
  br i1 %orders, label %order, label %round
order:
  store i1 false, ptr @orders_memory
  call void @sim.order_warp()
  br label %round
done:
  ret void
}

define internal void @run_lanes(i64 %first, i32 %ready) {
entry:
  %wide = zext i32 %ready to i64
  br label %lane
lane:
  %step = phi i64 [0, %entry], [%next, %stopped]
  %index = call i64 @in_order(i64 %step, i64 32)
  %shifted = lshr i64 %wide, %index
  %runs = trunc i64 %shifted to i1
  br i1 %runs, label %run, label %stopped
run:
  %thread = add i64 %first, %index
  store i64 %thread, ptr @sim.thread
  %context_at = getelementptr ptr, ptr @contexts, i64 %thread
  %context = load ptr, ptr %context_at
  %new = icmp eq ptr %context, null
  br i1 %new, label %start, label %resume
start:
  %stack = call ptr @stack_of(i64 %thread)
  call void @sim.start(ptr @scheduler, ptr %stack, ptr @run_fiber)
  br label %stopped
resume:
  call void @sim.switch(ptr @scheduler, ptr %context)
  br label %stopped
stopped:
  %next = add i64 %step, 1
  %more = icmp ult i64 %next, 32
  br i1 %more, label %lane, label %done
done:
  ret void
}

; Lanes that wait at one site, and are exactly those of their mask. If none are, the warp is stuck.
define internal i32 @complete_group(i64 %first, i32 %waiting) {
entry:
  %sites = load <32 x i64>, ptr @sites, align 8
  %masks = load <32 x i32>, ptr @masks, align 4
  br label %candidate
candidate:
  %left = phi i32 [%waiting, %entry], [%rest, %incomplete]
  %narrow = call i32 @llvm.cttz.i32(i32 %left, i1 true)
  %lane = zext i32 %narrow to i64
  %site_at = getelementptr i64, ptr @sites, i64 %lane
  %site = load i64, ptr %site_at
  %mask_at = getelementptr i32, ptr @masks, i64 %lane
  %mask = load i32, ptr %mask_at
  %one_site = insertelement <1 x i64> poison, i64 %site, i32 0
  %each_site = shufflevector <1 x i64> %one_site, <1 x i64> poison, <32 x i32> zeroinitializer
  %one_mask = insertelement <1 x i32> poison, i32 %mask, i32 0
  %each_mask = shufflevector <1 x i32> %one_mask, <1 x i32> poison, <32 x i32> zeroinitializer
  %same_site = icmp eq <32 x i64> %sites, %each_site
  %same_mask = icmp eq <32 x i32> %masks, %each_mask
  %same = and <32 x i1> %same_site, %same_mask
  %alike = bitcast <32 x i1> %same to i32
  %group = and i32 %alike, %waiting
  %complete = icmp eq i32 %group, %mask
  br i1 %complete, label %done, label %incomplete
incomplete:
  %others = xor i32 %group, -1
  %rest = and i32 %left, %others
  %stuck = icmp eq i32 %rest, 0
  br i1 %stuck, label %fail, label %candidate
fail:
  %thread = add i64 %first, %lane
  store i64 %thread, ptr @sim.thread
  call void @sim.fail(i64 DIVERGENT_WARP, i64 %site, i64 0, i64 0)
  unreachable
done:
  ret i32 %group
}
