// The thread pool, for 64-bit POSIX systems. A `pause_*.mlir` file completes it with `@pause`.
//
// A launch gives each thread a share, as far as there are tasks: a run of consecutive ones. A
// thread claims its own tasks one by one, by decrementing the share's count, and then helps with
// what is left of the others. So claims rarely contend, and a thread meets the same data in each
// launch, still in its caches. No word is written by all threads, and a launch of few tasks neither
// touches nor wakes the workers that it has no share for.
//
// A thread reads a share's job only after a successful claim, and a launch cannot end while a claim
// is open. A worker that arrives late thus either finds nothing or joins the next launch, and the
// caller never waits for one to wake up.
//
// A worker with nothing to do spins for 200 microseconds, and then sleeps until it gets a share.
// Waking a thread takes microseconds, so the threads form a tree, and each wakes its four children.

!job = !llvm.struct<(
  ptr,  // 0 kernel          void (ptr arguments, i64 task, ptr scratch)
  ptr,  // 1 arguments
  i64,  // 2 end             the task after the share's last
  ptr,  // 3 scratch         that of worker 0, the caller
  i64   // 4 scratch_stride  bytes from one worker's scratch to the next
)>

// The padding gives each group its own 128 bytes: a cache line, or a pair that is fetched together.
!share = !llvm.struct<(
  // Written by each launch.
  i64,              // 0 unclaimed  zero or less when there is nothing to claim
  i64,              // 1 finished   counts up to zero, from minus the share's tasks
  i64,              // 2 launch     its number times 2**16, plus its number of shares
  !job,             // 3 job
  array<8 x i64>,
  // Written only when the share's worker falls asleep or is woken.
  i64,              // 5 asleep     1 if it may be asleep
  ptr,              // 6 handle     room for one worker's pthread_t
  array<14 x i64>,
  array<16 x i64>,  // 8 mutex      room for a pthread_mutex_t
  array<16 x i64>   // 9 wakeup     room for a pthread_cond_t
)>

!pool = !llvm.struct<(
  // Left alone by the workers while they are busy.
  i64,               // 0 taken      1 while a launch holds the pool
  i64,               // 1 launches   how many there have been
  i64,               // 2 stopping   1 once the workers are to exit
  i64,               // 3 unstarted  workers that the first launch starts
  i64,               // 4 started    shares that hold a handle
  i64,               // 5 numbered   workers that have taken their number
  i64,               // 6 threads    the workers and the caller
  i32,               // 7 set_mask   this system's SIG_SETMASK
  array<8 x i64>,
  array<0 x !share>  // 9 shares     one for each thread
)>

llvm.func @clock_gettime(i32, !llvm.ptr) -> i32
llvm.func @pthread_cond_destroy(!llvm.ptr) -> i32
llvm.func @pthread_cond_init(!llvm.ptr, !llvm.ptr) -> i32
llvm.func @pthread_cond_signal(!llvm.ptr) -> i32
llvm.func @pthread_cond_wait(!llvm.ptr, !llvm.ptr) -> i32
llvm.func @pthread_create(!llvm.ptr, !llvm.ptr, !llvm.ptr, !llvm.ptr) -> i32
llvm.func @pthread_join(!llvm.ptr, !llvm.ptr) -> i32
llvm.func @pthread_mutex_destroy(!llvm.ptr) -> i32
llvm.func @pthread_mutex_init(!llvm.ptr, !llvm.ptr) -> i32
llvm.func @pthread_mutex_lock(!llvm.ptr) -> i32
llvm.func @pthread_mutex_unlock(!llvm.ptr) -> i32
llvm.func @pthread_sigmask(i32, !llvm.ptr, !llvm.ptr) -> i32
llvm.func @sched_yield() -> i32
llvm.func @sigfillset(!llvm.ptr) -> i32

//===------------------------------------------------------------------------------------------===//
// Launching
//===------------------------------------------------------------------------------------------===//

// Calls `kernel` once for each task in [0, tasks), and returns when all have finished.
llvm.func @stagec_parallel(%pool: !llvm.ptr, %kernel: !llvm.ptr, %arguments: !llvm.ptr, %tasks: i64,
                           %scratch: !llvm.ptr, %scratch_stride: i64) attributes {no_unwind} {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %taken = llvm.getelementptr %pool[0, 0] : (!llvm.ptr) -> !llvm.ptr, !pool
  %several = arith.cmpi sgt, %tasks, %one : i64
  cf.cond_br %several, ^take_pool, ^run_inline

^take_pool:
  %was_taken = llvm.atomicrmw xchg %taken, %one acquire {alignment = 8} : !llvm.ptr, i64
  %was_free = arith.cmpi eq, %was_taken, %zero : i64
  cf.cond_br %was_free, ^share, ^run_inline

^share:
  %job0 = llvm.mlir.poison : !job
  %job1 = llvm.insertvalue %kernel, %job0[0] : !job
  %job2 = llvm.insertvalue %arguments, %job1[1] : !job
  %job3 = llvm.insertvalue %scratch, %job2[3] : !job
  %job = llvm.insertvalue %scratch_stride, %job3[4] : !job
  llvm.call @share_job(%pool, %job, %tasks) : (!llvm.ptr, !job, i64) -> ()
  llvm.store %zero, %taken atomic release {alignment = 8} : i64, !llvm.ptr
  llvm.return

^run_inline:
  scf.for %task = %zero to %tasks step %one : i64 {
    llvm.call %kernel(%arguments, %task, %scratch) : !llvm.ptr, (!llvm.ptr, i64, !llvm.ptr) -> ()
  }
  llvm.return
}

// Publishes the job, takes part in it, and waits for the tasks that workers claimed.
llvm.func internal @share_job(%pool: !llvm.ptr, %job: !job, %tasks: i64) attributes {no_unwind} {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %bits = arith.constant 16 : i64
  %launches_address = llvm.getelementptr %pool[0, 1] : (!llvm.ptr) -> !llvm.ptr, !pool
  %threads_address = llvm.getelementptr %pool[0, 6] : (!llvm.ptr) -> !llvm.ptr, !pool
  %launches = llvm.load %launches_address : !llvm.ptr -> i64
  %number = arith.addi %launches, %one : i64
  llvm.store %number, %launches_address : i64, !llvm.ptr
  %threads = llvm.load %threads_address : !llvm.ptr -> i64
  %shares = arith.minui %tasks, %threads : i64
  %shifted = arith.shli %number, %bits : i64
  %launch = arith.ori %shifted, %shares : i64
  %each = arith.divui %tasks, %shares : i64
  %spare = arith.remui %tasks, %shares : i64

  // The last share comes first, so a worker that sees its own knows that its children have theirs.
  %none = scf.for %step = %zero to %shares step %one iter_args(%end = %tasks) -> i64 : i64 {
    %left = arith.subi %shares, %step : i64
    %thread = arith.subi %left, %one : i64
    %gets_spare = arith.cmpi slt, %thread, %spare : i64
    %extra = arith.extui %gets_spare : i1 to i64
    %count = arith.addi %each, %extra : i64
    %owed = arith.subi %zero, %count : i64
    %own_job = llvm.insertvalue %end, %job[2] : !job
    %share = llvm.getelementptr %pool[0, 9, %thread] : (!llvm.ptr, i64) -> !llvm.ptr, !pool
    %finished = llvm.getelementptr %share[0, 1] : (!llvm.ptr) -> !llvm.ptr, !share
    %launch_address = llvm.getelementptr %share[0, 2] : (!llvm.ptr) -> !llvm.ptr, !share
    %job_address = llvm.getelementptr %share[0, 3] : (!llvm.ptr) -> !llvm.ptr, !share
    llvm.store %own_job, %job_address : !job, !llvm.ptr
    llvm.store %owed, %finished atomic monotonic {alignment = 8} : i64, !llvm.ptr
    llvm.store %launch, %launch_address atomic monotonic {alignment = 8} : i64, !llvm.ptr
    llvm.store %count, %share atomic release {alignment = 8} : i64, !llvm.ptr
    %start = arith.subi %end, %count : i64
    scf.yield %start : i64
  }

  // `@sleep_until_woken` does the mirror image, so one of the two sees the other's store.
  llvm.fence seq_cst
  llvm.call @start_workers(%pool) : (!llvm.ptr) -> ()
  llvm.call @take_part(%pool, %zero) : (!llvm.ptr, i64) -> ()
  scf.for %thread = %zero to %shares step %one : i64 {
    %finished = llvm.getelementptr %pool[0, 9, %thread, 1] : (!llvm.ptr, i64) -> !llvm.ptr, !pool
    llvm.call @wait_until_finished(%finished) : (!llvm.ptr) -> ()
  }
  llvm.return
}

// Wakes the thread's children, works through its own share, and then helps with the others.
//
// The caller visits every share, so each task is run. A worker's steps grow while it finds nothing,
// or all threads would read all shares.
llvm.func internal @take_part(%pool: !llvm.ptr, %worker: i64) attributes {no_unwind} {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %mask = arith.constant 0xffff : i64
  %own = llvm.getelementptr %pool[0, 9, %worker] : (!llvm.ptr, i64) -> !llvm.ptr, !pool
  %launch_address = llvm.getelementptr %own[0, 2] : (!llvm.ptr) -> !llvm.ptr, !share
  %launch = llvm.load %launch_address atomic acquire {alignment = 8} : !llvm.ptr -> i64
  %shares = arith.andi %launch, %mask : i64
  %is_caller = arith.cmpi eq, %worker, %zero : i64
  llvm.call @wake_children(%pool, %worker, %shares) : (!llvm.ptr, i64, i64) -> ()
  cf.br ^next(%zero, %one : i64, i64)

^next(%distance: i64, %step: i64):
  %goes_on = arith.cmpi slt, %distance, %shares : i64
  cf.cond_br %goes_on, ^visit, ^done

^visit:
  %position = arith.addi %worker, %distance : i64
  %wrapped = arith.subi %position, %shares : i64
  %owner = arith.minui %position, %wrapped : i64
  %share = llvm.getelementptr %pool[0, 9, %owner] : (!llvm.ptr, i64) -> !llvm.ptr, !pool
  %ran_any = llvm.call @run_share(%share, %launch, %worker) : (!llvm.ptr, i64, i64) -> i1
  %stays_near = arith.ori %ran_any, %is_caller : i1
  %doubled = arith.addi %step, %step : i64
  %next_step = arith.select %stays_near, %one, %doubled : i64
  %next_distance = arith.addi %distance, %next_step : i64
  cf.br ^next(%next_distance, %next_step : i64, i64)

^done:
  llvm.return
}

// Claims and runs a share's tasks, in ascending order. Tells whether it ran any.
llvm.func internal @run_share(%share: !llvm.ptr, %launch: i64, %worker: i64) -> i1
    attributes {no_unwind} {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %finished = llvm.getelementptr %share[0, 1] : (!llvm.ptr) -> !llvm.ptr, !share
  %launch_address = llvm.getelementptr %share[0, 2] : (!llvm.ptr) -> !llvm.ptr, !share
  %job_address = llvm.getelementptr %share[0, 3] : (!llvm.ptr) -> !llvm.ptr, !share
  cf.br ^look(%zero : i64)

^look(%count: i64):  // Reading first leaves a finished share in its owner's cache.
  %seen = llvm.load %share atomic acquire {alignment = 8} : !llvm.ptr -> i64
  %seen_launch = llvm.load %launch_address atomic monotonic {alignment = 8} : !llvm.ptr -> i64
  %any_left = arith.cmpi sgt, %seen, %zero : i64
  // A worker that meets the next launch here goes back, to begin that with its own share.
  %is_same = arith.cmpi eq, %seen_launch, %launch : i64
  %may_claim = arith.andi %any_left, %is_same : i1
  cf.cond_br %may_claim, ^claim, ^done

^claim:  // A failed claim leaves the word negative, and the next launch overwrites it.
  %left = llvm.atomicrmw sub %share, %one acquire {alignment = 8} : !llvm.ptr, i64
  %claimed = arith.cmpi sgt, %left, %zero : i64
  cf.cond_br %claimed, ^run, ^done

^run:
  %job = llvm.load %job_address : !llvm.ptr -> !job
  %kernel = llvm.extractvalue %job[0] : !job
  %arguments = llvm.extractvalue %job[1] : !job
  %end = llvm.extractvalue %job[2] : !job
  %first_scratch = llvm.extractvalue %job[3] : !job
  %scratch_stride = llvm.extractvalue %job[4] : !job
  %task = arith.subi %end, %left : i64
  %offset = arith.muli %worker, %scratch_stride : i64
  %scratch = llvm.getelementptr %first_scratch[%offset] : (!llvm.ptr, i64) -> !llvm.ptr, i8
  llvm.call %kernel(%arguments, %task, %scratch) : !llvm.ptr, (!llvm.ptr, i64, !llvm.ptr) -> ()
  %next_count = arith.addi %count, %one : i64
  cf.br ^look(%next_count : i64)

^done:
  %ran_any = arith.cmpi sgt, %count, %zero : i64
  scf.if %ran_any {
    llvm.atomicrmw add %finished, %count release {alignment = 8} : !llvm.ptr, i64
  }
  llvm.return %ran_any : i1
}

//===------------------------------------------------------------------------------------------===//
// Waiting
//===------------------------------------------------------------------------------------------===//

llvm.func internal @wait_until_finished(%finished: !llvm.ptr) attributes {no_unwind} {
  %zero = arith.constant 0 : i64
  %in_time = llvm.call @spin_until(%finished, %zero) : (!llvm.ptr, i64) -> i1
  cf.cond_br %in_time, ^done, ^yield

^yield:  // The worker that is behind may be waiting for this very core.
  llvm.call @sched_yield() : () -> i32
  %count = llvm.load %finished atomic acquire {alignment = 8} : !llvm.ptr -> i64
  %reached = arith.cmpi sge, %count, %zero : i64
  cf.cond_br %reached, ^done, ^yield

^done:
  llvm.return
}

// Polls `word` for a short while, and tells whether it reached `goal`.
llvm.func internal @spin_until(%word: !llvm.ptr, %goal: i64) -> i1 attributes {no_unwind} {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %polls_between_clocks = arith.constant 128 : i64
  %spin_nanoseconds = arith.constant 200000 : i64
  cf.br ^poll(%one, %zero : i64, i64)

^poll(%polls: i64, %start: i64):  // `start` is zero until the clock is first read.
  %value = llvm.load %word atomic acquire {alignment = 8} : !llvm.ptr -> i64
  %reached = arith.cmpi sge, %value, %goal : i64
  cf.cond_br %reached, ^done, ^pause

^pause:
  llvm.call @pause() : () -> ()
  %next_polls = arith.addi %polls, %one : i64
  %too_soon = arith.cmpi slt, %polls, %polls_between_clocks : i64
  cf.cond_br %too_soon, ^poll(%next_polls, %start : i64, i64), ^read_clock

^read_clock:
  %now = llvm.call @nanoseconds() : () -> i64
  %is_first = arith.cmpi eq, %start, %zero : i64
  %since = arith.select %is_first, %now, %start : i64
  %elapsed = arith.subi %now, %since : i64
  // The comparison is unsigned, so a clock that is set back ends the spin too.
  %in_time = arith.cmpi ult, %elapsed, %spin_nanoseconds : i64
  cf.cond_br %in_time, ^poll(%one, %since : i64, i64), ^done

^done:
  llvm.return %reached : i1
}

// The time by CLOCK_REALTIME, the one clock that has the same number on Linux and macOS.
llvm.func internal @nanoseconds() -> i64 attributes {no_unwind} {
  %one = arith.constant 1 : i64
  %billion = arith.constant 1000000000 : i64
  %realtime = arith.constant 0 : i32
  %timespec = llvm.alloca %one x !llvm.array<2 x i64> : (i64) -> !llvm.ptr
  llvm.call @clock_gettime(%realtime, %timespec) : (i32, !llvm.ptr) -> i32
  %fraction_address = llvm.getelementptr %timespec[1] : (!llvm.ptr) -> !llvm.ptr, i64
  %seconds = llvm.load %timespec : !llvm.ptr -> i64
  %fraction = llvm.load %fraction_address : !llvm.ptr -> i64
  %whole = arith.muli %seconds, %billion : i64
  %total = arith.addi %whole, %fraction : i64
  llvm.return %total : i64
}

// Blocks until the next share, unless there is work. Tells whether the worker is to exit instead.
llvm.func internal @sleep_until_woken(%pool: !llvm.ptr, %share: !llvm.ptr) -> i1
    attributes {no_unwind} {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %stopping = llvm.getelementptr %pool[0, 2] : (!llvm.ptr) -> !llvm.ptr, !pool
  %asleep = llvm.getelementptr %share[0, 5] : (!llvm.ptr) -> !llvm.ptr, !share
  %mutex = llvm.getelementptr %share[0, 8] : (!llvm.ptr) -> !llvm.ptr, !share
  %wakeup = llvm.getelementptr %share[0, 9] : (!llvm.ptr) -> !llvm.ptr, !share

  llvm.call @pthread_mutex_lock(%mutex) : (!llvm.ptr) -> i32
  llvm.store %one, %asleep atomic seq_cst {alignment = 8} : i64, !llvm.ptr
  %left = llvm.load %share atomic seq_cst {alignment = 8} : !llvm.ptr -> i64
  %stop = llvm.load %stopping atomic monotonic {alignment = 8} : !llvm.ptr -> i64
  %no_work = arith.cmpi sle, %left, %zero : i64
  %stays = arith.cmpi eq, %stop, %zero : i64
  %idle = arith.andi %no_work, %stays : i1
  scf.if %idle {
    // One wait, not a loop: a worker that wakes too late for its job should spin for the next.
    llvm.call @pthread_cond_wait(%wakeup, %mutex) : (!llvm.ptr, !llvm.ptr) -> i32
  }
  llvm.store %zero, %asleep atomic monotonic {alignment = 8} : i64, !llvm.ptr
  llvm.call @pthread_mutex_unlock(%mutex) : (!llvm.ptr) -> i32
  %exits = arith.cmpi ne, %stop, %zero : i64
  llvm.return %exits : i1
}

// Wakes those children of a thread that are among the first `shares` threads, and are asleep.
llvm.func internal @wake_children(%pool: !llvm.ptr, %parent: i64, %shares: i64)
    attributes {no_unwind} {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %children = arith.constant 4 : i64
  %earlier = arith.muli %parent, %children : i64
  %first = arith.addi %earlier, %one : i64
  %after = arith.addi %first, %children : i64
  %end = arith.minsi %after, %shares : i64
  scf.for %child = %first to %end step %one : i64 {
    %share = llvm.getelementptr %pool[0, 9, %child] : (!llvm.ptr, i64) -> !llvm.ptr, !pool
    %asleep = llvm.getelementptr %share[0, 5] : (!llvm.ptr) -> !llvm.ptr, !share
    %flag = llvm.load %asleep atomic seq_cst {alignment = 8} : !llvm.ptr -> i64
    %is_asleep = arith.cmpi ne, %flag, %zero : i64
    scf.if %is_asleep {
      llvm.call @wake(%share) : (!llvm.ptr) -> ()
    }
  }
  llvm.return
}

llvm.func internal @wake(%share: !llvm.ptr) attributes {no_unwind} {
  %zero = arith.constant 0 : i64
  %asleep = llvm.getelementptr %share[0, 5] : (!llvm.ptr) -> !llvm.ptr, !share
  %mutex = llvm.getelementptr %share[0, 8] : (!llvm.ptr) -> !llvm.ptr, !share
  %wakeup = llvm.getelementptr %share[0, 9] : (!llvm.ptr) -> !llvm.ptr, !share
  llvm.call @pthread_mutex_lock(%mutex) : (!llvm.ptr) -> i32
  llvm.store %zero, %asleep atomic monotonic {alignment = 8} : i64, !llvm.ptr
  llvm.call @pthread_mutex_unlock(%mutex) : (!llvm.ptr) -> i32
  llvm.call @pthread_cond_signal(%wakeup) : (!llvm.ptr) -> i32
  llvm.return
}

//===------------------------------------------------------------------------------------------===//
// The lives of a pool and of its workers
//===------------------------------------------------------------------------------------------===//

// The bytes of memory that a pool of `threads` needs.
llvm.func @stagec_pool_size(%threads: i64) -> i64 attributes {no_unwind} {
  %null = llvm.mlir.zero : !llvm.ptr
  %end = llvm.getelementptr %null[0, 9, %threads] : (!llvm.ptr, i64) -> !llvm.ptr, !pool
  %size = llvm.ptrtoint %end : !llvm.ptr to i64
  llvm.return %size : i64
}

// Makes a pool in zeroed memory. `threads` counts the caller of a launch too.
llvm.func @stagec_pool_open(%pool: !llvm.ptr, %threads: i64, %sig_setmask: i32)
    attributes {no_unwind} {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %defaults = llvm.mlir.zero : !llvm.ptr
  %taken = llvm.getelementptr %pool[0, 0] : (!llvm.ptr) -> !llvm.ptr, !pool
  %unstarted = llvm.getelementptr %pool[0, 3] : (!llvm.ptr) -> !llvm.ptr, !pool
  %threads_address = llvm.getelementptr %pool[0, 6] : (!llvm.ptr) -> !llvm.ptr, !pool
  %set_mask = llvm.getelementptr %pool[0, 7] : (!llvm.ptr) -> !llvm.ptr, !pool

  // A pool without workers stays taken, so that every launch runs inline.
  %alone = arith.cmpi eq, %threads, %one : i64
  %always_taken = arith.extui %alone : i1 to i64
  %workers = arith.subi %threads, %one : i64
  llvm.store %threads, %threads_address : i64, !llvm.ptr
  llvm.store %always_taken, %taken : i64, !llvm.ptr
  llvm.store %workers, %unstarted : i64, !llvm.ptr
  llvm.store %sig_setmask, %set_mask : i32, !llvm.ptr
  scf.for %thread = %zero to %threads step %one : i64 {
    %mutex = llvm.getelementptr %pool[0, 9, %thread, 8] : (!llvm.ptr, i64) -> !llvm.ptr, !pool
    %wakeup = llvm.getelementptr %pool[0, 9, %thread, 9] : (!llvm.ptr, i64) -> !llvm.ptr, !pool
    llvm.call @pthread_mutex_init(%mutex, %defaults) : (!llvm.ptr, !llvm.ptr) -> i32
    llvm.call @pthread_cond_init(%wakeup, %defaults) : (!llvm.ptr, !llvm.ptr) -> i32
  }
  llvm.return
}

// Starts the workers, the first time. If the system refuses one, the others do its share.
llvm.func internal @start_workers(%pool: !llvm.ptr) attributes {no_unwind} {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %success = arith.constant 0 : i32
  %null = llvm.mlir.zero : !llvm.ptr
  %work = llvm.mlir.addressof @work : !llvm.ptr
  %every_signal = llvm.alloca %one x !llvm.array<16 x i64> : (i64) -> !llvm.ptr
  %own_signals = llvm.alloca %one x !llvm.array<16 x i64> : (i64) -> !llvm.ptr
  %unstarted = llvm.getelementptr %pool[0, 3] : (!llvm.ptr) -> !llvm.ptr, !pool
  %started = llvm.getelementptr %pool[0, 4] : (!llvm.ptr) -> !llvm.ptr, !pool
  %set_mask = llvm.getelementptr %pool[0, 7] : (!llvm.ptr) -> !llvm.ptr, !pool
  %wanted = llvm.load %unstarted : !llvm.ptr -> i64
  %any_wanted = arith.cmpi sgt, %wanted, %zero : i64
  scf.if %any_wanted {
    // A thread inherits its creator's mask, and signals are for Python's threads to handle.
    %how = llvm.load %set_mask : !llvm.ptr -> i32
    llvm.call @sigfillset(%every_signal) : (!llvm.ptr) -> i32
    llvm.call @pthread_sigmask(%how, %every_signal, %own_signals)
        : (i32, !llvm.ptr, !llvm.ptr) -> i32
    %total = scf.for %attempt = %zero to %wanted step %one iter_args(%count = %zero) -> i64 : i64 {
      %handle = llvm.getelementptr %pool[0, 9, %count, 6] : (!llvm.ptr, i64) -> !llvm.ptr, !pool
      %status = llvm.call @pthread_create(%handle, %null, %work, %pool)
          : (!llvm.ptr, !llvm.ptr, !llvm.ptr, !llvm.ptr) -> i32
      %created = arith.cmpi eq, %status, %success : i32
      %added = arith.extui %created : i1 to i64
      %next_count = arith.addi %count, %added : i64
      scf.yield %next_count : i64
    }
    llvm.call @pthread_sigmask(%how, %own_signals, %null) : (i32, !llvm.ptr, !llvm.ptr) -> i32
    llvm.store %total, %started : i64, !llvm.ptr
    llvm.store %zero, %unstarted : i64, !llvm.ptr
  }
  llvm.return
}

// The body of a worker's thread.
llvm.func internal @work(%pool: !llvm.ptr) -> !llvm.ptr attributes {no_unwind} {
  %one = arith.constant 1 : i64
  %numbered = llvm.getelementptr %pool[0, 5] : (!llvm.ptr) -> !llvm.ptr, !pool
  %earlier = llvm.atomicrmw add %numbered, %one monotonic {alignment = 8} : !llvm.ptr, i64
  %worker = arith.addi %earlier, %one : i64
  %share = llvm.getelementptr %pool[0, 9, %worker] : (!llvm.ptr, i64) -> !llvm.ptr, !pool
  cf.br ^spin

^spin:
  %has_work = llvm.call @spin_until(%share, %one) : (!llvm.ptr, i64) -> i1
  cf.cond_br %has_work, ^run, ^sleep

^run:  // It comes here after each sleep too: its share may be gone, but not those of its children.
  llvm.call @take_part(%pool, %worker) : (!llvm.ptr, i64) -> ()
  cf.br ^spin

^sleep:
  %exits = llvm.call @sleep_until_woken(%pool, %share) : (!llvm.ptr, !llvm.ptr) -> i1
  cf.cond_br %exits, ^exit, ^run

^exit:
  %null = llvm.mlir.zero : !llvm.ptr
  llvm.return %null : !llvm.ptr
}

// Ends the workers, after which the pool's memory may be freed. No launch may be under way.
llvm.func @stagec_pool_close(%pool: !llvm.ptr) attributes {no_unwind} {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %null = llvm.mlir.zero : !llvm.ptr
  %stopping = llvm.getelementptr %pool[0, 2] : (!llvm.ptr) -> !llvm.ptr, !pool
  %started = llvm.getelementptr %pool[0, 4] : (!llvm.ptr) -> !llvm.ptr, !pool
  %threads_address = llvm.getelementptr %pool[0, 6] : (!llvm.ptr) -> !llvm.ptr, !pool
  %count = llvm.load %started : !llvm.ptr -> i64
  %threads = llvm.load %threads_address : !llvm.ptr -> i64

  llvm.store %one, %stopping atomic monotonic {alignment = 8} : i64, !llvm.ptr
  scf.for %thread = %one to %threads step %one : i64 {
    %share = llvm.getelementptr %pool[0, 9, %thread] : (!llvm.ptr, i64) -> !llvm.ptr, !pool
    llvm.call @wake(%share) : (!llvm.ptr) -> ()
  }
  scf.for %position = %zero to %count step %one : i64 {
    %handle = llvm.getelementptr %pool[0, 9, %position, 6] : (!llvm.ptr, i64) -> !llvm.ptr, !pool
    %thread = llvm.load %handle : !llvm.ptr -> !llvm.ptr
    llvm.call @pthread_join(%thread, %null) : (!llvm.ptr, !llvm.ptr) -> i32
  }
  scf.for %thread = %zero to %threads step %one : i64 {
    %mutex = llvm.getelementptr %pool[0, 9, %thread, 8] : (!llvm.ptr, i64) -> !llvm.ptr, !pool
    %wakeup = llvm.getelementptr %pool[0, 9, %thread, 9] : (!llvm.ptr, i64) -> !llvm.ptr, !pool
    llvm.call @pthread_cond_destroy(%wakeup) : (!llvm.ptr) -> i32
    llvm.call @pthread_mutex_destroy(%mutex) : (!llvm.ptr) -> i32
  }
  llvm.return
}
