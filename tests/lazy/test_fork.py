"""The child of a fork can go on, whatever other threads of its parent were doing."""

from tests.processes import run_python


def test_a_child_stages_and_computes_what_another_thread_had_begun():
    printed = run_python("""
        import os, signal, threading
        from stagec import Tensor, jit
        from stagec.frontend.lazy import evaluation

        parent, begun, forked = os.getpid(), threading.Event(), threading.Event()
        run_segment = evaluation._run_segment

        def stalled(*values):
            if os.getpid() == parent:
                begun.set()
                forked.wait()
            return run_segment(*values)

        evaluation._run_segment = stalled
        pending = Tensor([1.0]) + 1
        f = jit(lambda x: x * pending)
        threading.Thread(target=f, args=[Tensor([3.0])]).start()
        begun.wait()
        if os.fork() == 0:
            signal.alarm(60)
            print(f(Tensor([4.0])).item(), flush=True)
            os._exit(0)
        forked.set()
        os.wait()
    """)
    assert printed == "8.0"
