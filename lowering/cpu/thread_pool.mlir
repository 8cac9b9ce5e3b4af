// The thread pool, for 64-bit POSIX systems. A `pause_*.mlir` file completes it with `@pause`.
//
// A launch gives each thread a share: a run of consecutive tasks. A thread claims its own tasks one
// by one, by decrementing the share's count, and then helps with what is left of the others. So
// claims rarely contend, and a thread meets the same data in each launch, still in its caches.
//
// A thread reads a share's job only after a successful claim, and a launch cannot end while a claim
// is open. A worker that arrives late thus either finds nothing or joins the next launch, and the
// caller never waits for one to wake up.
//
// A worker with nothing to do spins for 200 microseconds, and then sleeps until the next launch.

!job = !llvm.struct<(
  ptr,  // 0 kernel          void (ptr arguments, i64 task, ptr scratch)
  ptr,  // 1 arguments
  i64,  // 2 end             the task after the share's last
  ptr,  // 3 scratch         that of worker 0, the caller
  i64   // 4 scratch_stride  bytes from one worker's scratch to the next
)>

// The padding gives each group its own 128 bytes: a cache line, or a pair that is fetched together.
!share = !llvm.struct<(
  i64,              // 0 unclaimed  zero or less when there is nothing to claim
  !job,             // 1 job
  ptr,              // 2 handle     room for one worker's pthread_t
  array<9 x i64>
)>

!pool = !llvm.struct<(
  // Written by the workers, and polled by the caller.
  i64,               //  0 finished    all the tasks that workers ever ran
  array<15 x i64>,
  // Left alone by the workers while they are busy.
  i64,               //  2 taken       1 while a launch holds the pool
  i64,               //  3 asleep      1 if a worker may be asleep, or is still to be started
  i64,               //  4 stopping    1 once the workers are to exit
  i64,               //  5 unstarted   workers that the first launch starts
  i64,               //  6 started     shares that hold a handle
  i64,               //  7 numbered    workers that have taken their number
  i64,               //  8 threads     the workers and the caller
  i32,               //  9 set_mask    this system's SIG_SETMASK
  array<8 x i64>,
  array<16 x i64>,   // 11 mutex       room for a pthread_mutex_t
  array<16 x i64>,   // 12 wakeup      room for a pthread_cond_t
  array<0 x !share>  // 13 shares      one for each thread
)>

llvm.func @clock_gettime(i32, !llvm.ptr) -> i32
llvm.func @pthread_cond_broadcast(!llvm.ptr) -> i32
llvm.func @pthread_cond_destroy(!llvm.ptr) -> i32
llvm.func @pthread_cond_init(!llvm.ptr, !llvm.ptr) -> i32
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
  %taken = llvm.getelementptr %pool[0, 2] : (!llvm.ptr) -> !llvm.ptr, !pool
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
  %finished = llvm.getelementptr %pool[0, 0] : (!llvm.ptr) -> !llvm.ptr, !pool
  %asleep = llvm.getelementptr %pool[0, 3] : (!llvm.ptr) -> !llvm.ptr, !pool
  %threads_address = llvm.getelementptr %pool[0, 8] : (!llvm.ptr) -> !llvm.ptr, !pool
  %threads = llvm.load %threads_address : !llvm.ptr -> i64
  %finished_before = llvm.load %finished atomic monotonic {alignment = 8} : !llvm.ptr -> i64
  %each = arith.divui %tasks, %threads : i64
  %spare = arith.remui %tasks, %threads : i64
  %all = scf.for %thread = %zero to %threads step %one iter_args(%start = %zero) -> i64 : i64 {
    %gets_spare = arith.cmpi slt, %thread, %spare : i64
    %extra = arith.extui %gets_spare : i1 to i64
    %count = arith.addi %each, %extra : i64
    %end = arith.addi %start, %count : i64
    %own_job = llvm.insertvalue %end, %job[2] : !job
    %share = llvm.getelementptr %pool[0, 13, %thread] : (!llvm.ptr, i64) -> !llvm.ptr, !pool
    %job_address = llvm.getelementptr %share[0, 1] : (!llvm.ptr) -> !llvm.ptr, !share
    llvm.store %own_job, %job_address : !job, !llvm.ptr
    llvm.store %count, %share atomic release {alignment = 8} : i64, !llvm.ptr
    scf.yield %end : i64
  }

  // `@sleep_until_woken` does the mirror image, so one of the two sees the other's store.
  llvm.fence seq_cst
  %sleepers = llvm.load %asleep atomic seq_cst {alignment = 8} : !llvm.ptr -> i64
  %any_asleep = arith.cmpi ne, %sleepers, %zero : i64
  scf.if %any_asleep {
    llvm.call @wake_workers(%pool) : (!llvm.ptr) -> ()
    llvm.call @start_workers(%pool) : (!llvm.ptr) -> ()
  }

  %mine = llvm.call @run_tasks(%pool, %zero) : (!llvm.ptr, i64) -> i64
  %theirs = arith.subi %tasks, %mine : i64
  %goal = arith.addi %finished_before, %theirs : i64
  %all_finished = llvm.call @spin_until(%finished, %goal) : (!llvm.ptr, i64) -> i1
  cf.cond_br %all_finished, ^done, ^yield

^yield:  // The worker that is behind may be waiting for this very core.
  llvm.call @sched_yield() : () -> i32
  %count = llvm.load %finished atomic acquire {alignment = 8} : !llvm.ptr -> i64
  %reached = arith.cmpi sge, %count, %goal : i64
  cf.cond_br %reached, ^done, ^yield

^done:
  llvm.return
}

// Works through the worker's own share, and then through each other. Gives the tasks that it ran.
llvm.func internal @run_tasks(%pool: !llvm.ptr, %worker: i64) -> i64 attributes {no_unwind} {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %threads_address = llvm.getelementptr %pool[0, 8] : (!llvm.ptr) -> !llvm.ptr, !pool
  %threads = llvm.load %threads_address : !llvm.ptr -> i64
  %total = scf.for %step = %zero to %threads step %one iter_args(%count = %zero) -> i64 : i64 {
    %position = arith.addi %worker, %step : i64
    %owner = arith.remui %position, %threads : i64
    %share = llvm.getelementptr %pool[0, 13, %owner] : (!llvm.ptr, i64) -> !llvm.ptr, !pool
    %ran = llvm.call @run_share(%share, %worker) : (!llvm.ptr, i64) -> i64
    %next_count = arith.addi %count, %ran : i64
    scf.yield %next_count : i64
  }
  llvm.return %total : i64
}

// Claims and runs a share's tasks, in ascending order. Gives the number that it ran.
llvm.func internal @run_share(%share: !llvm.ptr, %worker: i64) -> i64 attributes {no_unwind} {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %job_address = llvm.getelementptr %share[0, 1] : (!llvm.ptr) -> !llvm.ptr, !share
  cf.br ^look(%zero : i64)

^look(%count: i64):  // Reading first leaves a finished share in its owner's cache.
  %seen = llvm.load %share atomic monotonic {alignment = 8} : !llvm.ptr -> i64
  %any_left = arith.cmpi sgt, %seen, %zero : i64
  cf.cond_br %any_left, ^claim, ^done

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
  llvm.return %count : i64
}

//===------------------------------------------------------------------------------------------===//
// Waiting
//===------------------------------------------------------------------------------------------===//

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

// Blocks until the next launch, unless there is work. Tells whether the worker is to exit instead.
llvm.func internal @sleep_until_woken(%pool: !llvm.ptr, %share: !llvm.ptr) -> i1
    attributes {no_unwind} {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %asleep = llvm.getelementptr %pool[0, 3] : (!llvm.ptr) -> !llvm.ptr, !pool
  %stopping = llvm.getelementptr %pool[0, 4] : (!llvm.ptr) -> !llvm.ptr, !pool
  %mutex = llvm.getelementptr %pool[0, 11] : (!llvm.ptr) -> !llvm.ptr, !pool
  %wakeup = llvm.getelementptr %pool[0, 12] : (!llvm.ptr) -> !llvm.ptr, !pool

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
  llvm.call @pthread_mutex_unlock(%mutex) : (!llvm.ptr) -> i32
  %exits = arith.cmpi ne, %stop, %zero : i64
  llvm.return %exits : i1
}

llvm.func internal @wake_workers(%pool: !llvm.ptr) attributes {no_unwind} {
  %zero = arith.constant 0 : i64
  %asleep = llvm.getelementptr %pool[0, 3] : (!llvm.ptr) -> !llvm.ptr, !pool
  %mutex = llvm.getelementptr %pool[0, 11] : (!llvm.ptr) -> !llvm.ptr, !pool
  %wakeup = llvm.getelementptr %pool[0, 12] : (!llvm.ptr) -> !llvm.ptr, !pool
  llvm.call @pthread_mutex_lock(%mutex) : (!llvm.ptr) -> i32
  llvm.store %zero, %asleep atomic monotonic {alignment = 8} : i64, !llvm.ptr
  llvm.call @pthread_mutex_unlock(%mutex) : (!llvm.ptr) -> i32
  llvm.call @pthread_cond_broadcast(%wakeup) : (!llvm.ptr) -> i32
  llvm.return
}

//===------------------------------------------------------------------------------------------===//
// The lives of a pool and of its workers
//===------------------------------------------------------------------------------------------===//

// The bytes of memory that a pool of `threads` needs.
llvm.func @stagec_pool_size(%threads: i64) -> i64 attributes {no_unwind} {
  %null = llvm.mlir.zero : !llvm.ptr
  %end = llvm.getelementptr %null[0, 13, %threads] : (!llvm.ptr, i64) -> !llvm.ptr, !pool
  %size = llvm.ptrtoint %end : !llvm.ptr to i64
  llvm.return %size : i64
}

// Makes a pool in zeroed memory. `threads` counts the caller of a launch too.
llvm.func @stagec_pool_open(%pool: !llvm.ptr, %threads: i64, %sig_setmask: i32)
    attributes {no_unwind} {
  %one = arith.constant 1 : i64
  %defaults = llvm.mlir.zero : !llvm.ptr
  %taken = llvm.getelementptr %pool[0, 2] : (!llvm.ptr) -> !llvm.ptr, !pool
  %asleep = llvm.getelementptr %pool[0, 3] : (!llvm.ptr) -> !llvm.ptr, !pool
  %unstarted = llvm.getelementptr %pool[0, 5] : (!llvm.ptr) -> !llvm.ptr, !pool
  %set_mask = llvm.getelementptr %pool[0, 9] : (!llvm.ptr) -> !llvm.ptr, !pool
  %mutex = llvm.getelementptr %pool[0, 11] : (!llvm.ptr) -> !llvm.ptr, !pool
  %wakeup = llvm.getelementptr %pool[0, 12] : (!llvm.ptr) -> !llvm.ptr, !pool

  // A pool without workers stays taken, so that every launch runs inline.
  %alone = arith.cmpi eq, %threads, %one : i64
  %always_taken = arith.extui %alone : i1 to i64
  %workers = arith.subi %threads, %one : i64
  %threads_address = llvm.getelementptr %pool[0, 8] : (!llvm.ptr) -> !llvm.ptr, !pool
  llvm.store %threads, %threads_address : i64, !llvm.ptr
  llvm.store %always_taken, %taken : i64, !llvm.ptr
  llvm.store %one, %asleep : i64, !llvm.ptr
  llvm.store %workers, %unstarted : i64, !llvm.ptr
  llvm.store %sig_setmask, %set_mask : i32, !llvm.ptr
  llvm.call @pthread_mutex_init(%mutex, %defaults) : (!llvm.ptr, !llvm.ptr) -> i32
  llvm.call @pthread_cond_init(%wakeup, %defaults) : (!llvm.ptr, !llvm.ptr) -> i32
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
  %unstarted = llvm.getelementptr %pool[0, 5] : (!llvm.ptr) -> !llvm.ptr, !pool
  %started = llvm.getelementptr %pool[0, 6] : (!llvm.ptr) -> !llvm.ptr, !pool
  %set_mask = llvm.getelementptr %pool[0, 9] : (!llvm.ptr) -> !llvm.ptr, !pool
  %wanted = llvm.load %unstarted : !llvm.ptr -> i64
  %any_wanted = arith.cmpi sgt, %wanted, %zero : i64
  scf.if %any_wanted {
    // A thread inherits its creator's mask, and signals are for Python's threads to handle.
    %how = llvm.load %set_mask : !llvm.ptr -> i32
    llvm.call @sigfillset(%every_signal) : (!llvm.ptr) -> i32
    llvm.call @pthread_sigmask(%how, %every_signal, %own_signals)
        : (i32, !llvm.ptr, !llvm.ptr) -> i32
    %total = scf.for %attempt = %zero to %wanted step %one iter_args(%count = %zero) -> i64 : i64 {
      %handle = llvm.getelementptr %pool[0, 13, %count, 2] : (!llvm.ptr, i64) -> !llvm.ptr, !pool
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
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %finished = llvm.getelementptr %pool[0, 0] : (!llvm.ptr) -> !llvm.ptr, !pool
  %numbered = llvm.getelementptr %pool[0, 7] : (!llvm.ptr) -> !llvm.ptr, !pool
  %earlier = llvm.atomicrmw add %numbered, %one monotonic {alignment = 8} : !llvm.ptr, i64
  %worker = arith.addi %earlier, %one : i64
  %share = llvm.getelementptr %pool[0, 13, %worker] : (!llvm.ptr, i64) -> !llvm.ptr, !pool
  cf.br ^spin

^spin:
  %has_work = llvm.call @spin_until(%share, %one) : (!llvm.ptr, i64) -> i1
  cf.cond_br %has_work, ^run, ^sleep

^run:
  %count = llvm.call @run_tasks(%pool, %worker) : (!llvm.ptr, i64) -> i64
  %ran_any = arith.cmpi sgt, %count, %zero : i64
  scf.if %ran_any {
    llvm.atomicrmw add %finished, %count release {alignment = 8} : !llvm.ptr, i64
  }
  cf.br ^spin

^sleep:
  %exits = llvm.call @sleep_until_woken(%pool, %share) : (!llvm.ptr, !llvm.ptr) -> i1
  cf.cond_br %exits, ^exit, ^spin

^exit:
  %null = llvm.mlir.zero : !llvm.ptr
  llvm.return %null : !llvm.ptr
}

// Ends the workers, after which the pool's memory may be freed. No launch may be under way.
llvm.func @stagec_pool_close(%pool: !llvm.ptr) attributes {no_unwind} {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %null = llvm.mlir.zero : !llvm.ptr
  %stopping = llvm.getelementptr %pool[0, 4] : (!llvm.ptr) -> !llvm.ptr, !pool
  %started = llvm.getelementptr %pool[0, 6] : (!llvm.ptr) -> !llvm.ptr, !pool
  %mutex = llvm.getelementptr %pool[0, 11] : (!llvm.ptr) -> !llvm.ptr, !pool
  %wakeup = llvm.getelementptr %pool[0, 12] : (!llvm.ptr) -> !llvm.ptr, !pool

  llvm.store %one, %stopping atomic monotonic {alignment = 8} : i64, !llvm.ptr
  llvm.call @wake_workers(%pool) : (!llvm.ptr) -> ()
  %count = llvm.load %started : !llvm.ptr -> i64
  scf.for %position = %zero to %count step %one : i64 {
    %handle = llvm.getelementptr %pool[0, 13, %position, 2] : (!llvm.ptr, i64) -> !llvm.ptr, !pool
    %thread = llvm.load %handle : !llvm.ptr -> !llvm.ptr
    llvm.call @pthread_join(%thread, %null) : (!llvm.ptr, !llvm.ptr) -> i32
  }
  llvm.call @pthread_cond_destroy(%wakeup) : (!llvm.ptr) -> i32
  llvm.call @pthread_mutex_destroy(%mutex) : (!llvm.ptr) -> i32
  llvm.return
}
