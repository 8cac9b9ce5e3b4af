"""A fork, an exit and an interrupt wait for what must not be left half done."""

from tests.processes import run_python


def test_a_fork_waits_for_an_import_and_frees_the_locks_of_other_threads(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import __main__, time\n__main__.begun.set()\ntime.sleep(0.1)\nanswer = 42\n"
    )
    printed = run_python(
        """
        import os, signal, sys, threading
        import stagec
        from stagec.support.process import importing, lock_freed_by_fork

        stagec.__path__.append(sys.argv[1])
        lock, begun, forked = lock_freed_by_fork(), threading.Event(), threading.Event()

        def work():
            with lock:
                with importing:
                    import stagec.slow
                forked.wait()

        threading.Thread(target=work).start()
        begun.wait()
        if os.fork() == 0:
            signal.alarm(20)
            with lock:
                from stagec.slow import answer
            print(answer, flush=True)
            os._exit(0)
        forked.set()
        os.wait()
        """,
        arguments=[tmp_path],
    )
    assert printed == "42"


def test_a_daemon_thread_leaves_its_block_before_the_exit_and_enters_no_other():
    printed = run_python("""
        import threading, time
        from stagec.support import process

        inside = threading.Event()

        def work():
            with process.delaying_exit():
                inside.set()
                while not process._is_exiting:
                    time.sleep(0.001)
                print("finished", flush=True)
                with process.delaying_exit():
                    print("went on", flush=True)

        threading.Thread(target=work, daemon=True).start()
        inside.wait()
    """)
    assert printed == "finished"


def test_an_interrupt_does_not_break_off_the_import_of_a_part():
    printed = run_python("""
        import signal, sys
        import stagec

        def interrupt(event, arguments):
            is_midway = event == "import" and arguments[0] == "stagec.nn.naming"
            if is_midway and not sent:
                sent.append(True)
                signal.raise_signal(signal.SIGINT)

        sent = []
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(interrupt)
        try:
            stagec.nn
        except KeyboardInterrupt:
            print("stagec.nn" in sys.modules, stagec.nn.Linear(2, 3).bias.shape)
    """)
    assert printed == "True (3,)"
