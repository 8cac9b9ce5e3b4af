"""Eight threads at once get the results that one gets."""

import os
import random
import threading

import numpy as np

import stagec
from stagec import Tensor, compilation
from tests.stress import jobs
from tests.stress.children import attempt, in_child, together

THREADS = 8


def start_cold(seed):
    order = random.Random(seed).sample(jobs.FRESH * 2, THREADS)
    together(THREADS, lambda number: attempt(order[number], seed))


def test_all_threads_are_the_first_to_import(share_of):
    for seed in range(share_of(8)):
        in_child(start_cold, seed)


def mix(count):
    choices = [*jobs.Shared().jobs, *jobs.FRESH, jobs.change_settings]

    def work(number):
        rng = random.Random(number)
        for _ in range(count):
            attempt(rng.choice(choices), rng.randrange(10_000))

    together(THREADS, work)


def test_every_kind_of_work_at_once(share_of):
    in_child(mix, 3 + share_of(150))


def round_alike(count):
    """These sums do round, so any change in how the work is split would show."""
    F = stagec.functional
    x = np.random.default_rng(0).normal(size=(300, 256)).astype(np.float32)
    run = compilation.compile(lambda x: F.sum(F.softmax(x @ x.T) @ x, axis=0))(x)
    stagec.set_num_threads(1)
    expected = run(x).to_numpy()

    def work(number):
        for step in range(count):
            if number == 0:
                stagec.set_num_threads(1 + step % (8 * os.cpu_count()))
            jobs.check(run(x), expected)

    together(THREADS, work)


def test_bits_do_not_depend_on_the_pool_or_on_who_holds_it(share_of):
    in_child(round_alike, 10 + share_of(300))


def read_while_written(count):
    """Only the lines that use the buffer are under the lock. Values are computed outside it."""
    counter, lock, total = Tensor(np.zeros(1 << 17, np.float32)), threading.Lock(), 0

    def work(number):
        nonlocal total
        for step in range(count):
            with lock:
                pending, expected = (counter if step % 2 else counter[:4]) + 1, total + 1
                if number % 2:
                    counter[...], total = counter + 1, expected
            jobs.check(pending, np.full(pending.shape, expected, np.float32))

    together(THREADS, work)


def test_a_pending_reader_keeps_its_value_while_others_write(share_of):
    in_child(read_while_written, 20 + share_of(1000))
