"""Ctrl-C arrives soon, and leaves everything usable."""

import gc
import os
import random
import signal
import sys
import threading
import time
from contextlib import suppress
from itertools import islice

import numpy as np

import stagec
from stagec import TensorType, compilation
from tests.stress import jobs
from tests.stress.children import attempt, in_child


def interrupted(work, after):
    """Sends SIGINT to this process during `work()`, and gives the CPU time that it then took."""
    sent = []

    def send():
        sent.append(time.clock_gettime(clock))
        os.kill(os.getpid(), signal.SIGINT)

    clock = time.pthread_getcpuclockid(threading.get_ident())
    timer = threading.Timer(after, send)
    try:
        timer.start()
        while True:
            work()
    except KeyboardInterrupt:
        late = time.clock_gettime(clock) - sent[0]
    timer.join()
    return late


def interrupt_native_calls(count):
    F, add = stagec.functional, jobs.host_op()
    turn = np.roll(np.eye(512, dtype=np.float32), 1, 0)
    step = compilation.as_subgraph(lambda x, turn: x @ turn)

    def repeated(body):
        def loop(x, steps):
            return F.while_loop(lambda s: s[0] < steps, lambda s: (s[0] + 1, body(s[1])), (0, x))[1]

        return compilation.compile(loop)(jobs.ROWS, TensorType("int64", []))

    def straight(x, turn):
        for _ in range(512):
            x = step(x, turn)
        return x

    x, wide = jobs.numbers(0, 3, 64), jobs.numbers(0, 20_000, 512)
    on_host, natively = repeated(add), repeated(lambda x: x + 7)
    long = compilation.compile(straight)(TensorType("float32", ["rows", 512]), turn)
    calls = [
        lambda: natively(x, 2**62),
        lambda: on_host(x, 2**62),
        lambda: natively.profile(x, 2**62),
        lambda: long(wide, turn),
    ]
    for seed in range(count):
        for call in calls:
            assert interrupted(call, random.Random(seed).uniform(0.01, 0.1)) < 3
        jobs.check(natively(x, 5), x + 35)
        jobs.check(on_host(x, 5), x + 35)
        jobs.check(long(wide[:2], turn), wide[:2])


def test_one_long_call_is_interrupted(share_of):
    in_child(interrupt_native_calls, share_of(20))


def interrupt_generation(count):
    from examples import decoding, gpt2_model

    config = gpt2_model.Config(
        vocab_size=256, n_positions=512, n_embd=64, n_layer=2, n_head=2, eos_token_id=None
    )
    staged, rng = gpt2_model.stage(config), np.random.default_rng(0)
    weights = {name: rng.normal(size=t.shape).astype("f4") for name, t in staged.weights.items()}
    session = decoding.Session(config, staged.compile(weights))
    expected = list(islice(session.generate([1, 2, 3]), 30))
    for _ in range(count):
        interrupted(lambda: list(session.generate([1, 2, 3])), rng.uniform(0.001, 0.05))
        assert list(islice(session.resume([1, 2, 3]), 30)) == expected


def test_a_generation_is_interrupted(share_of):
    in_child(interrupt_generation, share_of(200))


def signal_at(moment, work):
    """Raises SIGINT at that one of the places where Python looks for signals. Counts those."""
    seen = 0

    def look(frame, event, argument):
        nonlocal seen
        if event in ("call", "c_return"):
            seen += 1
            if seen == moment:
                signal.raise_signal(signal.SIGINT)

    with suppress(KeyboardInterrupt):
        try:
            sys.setprofile(look)
            work()
        finally:
            sys.setprofile(None)
    return seen


def check_all_is_sound(job, seed):
    assert gc.isenabled()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert all(path.suffix == ".entry" for path in stagec.get_cache_dir().iterdir())
    attempt(job, seed)
    other = threading.Thread(target=attempt, args=[job, seed + 1])  # It needs each lock too.
    other.start()
    other.join()


def ignore_interrupted_finalizers():
    """Python drops an exception that a finalizer raises, a `KeyboardInterrupt` too."""
    sys.unraisablehook = lambda lost: (
        lost.exc_type is KeyboardInterrupt or sys.__unraisablehook__(lost)
    )


def interrupt_anywhere(kinds, count):
    ignore_interrupted_finalizers()
    shared = jobs.Shared()
    choices = [*shared.jobs, *jobs.FRESH]
    for job in random.Random(0).sample(choices, min(kinds, len(choices))):
        job(0)
        stagec.cache.clear()
        moments = [signal_at(0, lambda job=job: job(0)) for _ in ("cold", "cached")]
        for seed in range(count):
            if is_cold := seed % 2 == 0:
                stagec.cache.clear()
            moment = random.Random(seed).randrange(moments[not is_cold])
            attempt(lambda _, job=job, moment=moment: signal_at(moment, lambda: job(0)), seed)
            check_all_is_sound(job, 0)
    shared.graph.bind_weights({"w": shared.weight})  # No run is thought to be in flight.


def test_an_interrupt_anywhere_leaves_all_sound(share_of):
    in_child(interrupt_anywhere, share_of(400), 1 + share_of(15))


def interrupt_first_use(name, moment):
    ignore_interrupted_finalizers()
    job = getattr(jobs, name)
    signal_at(moment, lambda: job(0))
    attempt(job, 0)
    check_all_is_sound(jobs.compile_and_call, 0)


def test_an_interrupt_during_the_first_imports_leaves_all_sound(share_of):
    for seed in range(share_of(12)):
        rng = random.Random(seed)
        in_child(interrupt_first_use, rng.choice(jobs.FRESH).__name__, rng.randrange(300_000))
