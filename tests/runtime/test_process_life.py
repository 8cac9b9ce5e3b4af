"""A fork and an exit wait for what other threads must not leave half done."""

from tests.processes import run_python


def test_a_fork_waits_for_an_import_and_frees_the_locks_of_other_threads(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import __main__, time\n__main__.begun.set()\ntime.sleep(0.1)\nanswer = 42\n"
    )
    printed = run_python(
        """
        import os, signal, sys, threading
        import stagec
        from stagec.support.forks import lock_freed_by_fork

        stagec.__path__.append(sys.argv[1])
        lock, begun, forked = lock_freed_by_fork(), threading.Event(), threading.Event()

        def work():
            with lock:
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
        from stagec.support import exits

        inside = threading.Event()

        def work():
            with exits.delaying_exit():
                inside.set()
                while not exits._is_exiting:
                    time.sleep(0.001)
                print("finished", flush=True)
                with exits.delaying_exit():
                    print("went on", flush=True)

        threading.Thread(target=work, daemon=True).start()
        inside.wait()
    """)
    assert printed == "finished"
