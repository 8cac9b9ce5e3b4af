"""The line that long work shows on a terminal."""

import os
import select
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest

from stagec import DType, TensorType, compilation
from stagec import functional as F
from stagec.compiler.lowering import machine
from stagec.support import progress
from stagec.support.progress import showing_progress


class Terminal:
    def __init__(self):
        self.reader, self.writer = os.openpty()
        self.text = ""

    def read(self, timeout):
        is_ready = bool(select.select([self.reader], [], [], timeout)[0])
        self.text += os.read(self.reader, 4096).decode() if is_ready else ""
        return is_ready

    def wait_for(self, words):
        while words not in self.text:
            assert self.read(30), f"{words!r} is not in {self.text!r}"

    def visible(self):
        """What is left on the line."""
        os.write(self.writer, b"\r$")
        self.wait_for("$")
        line = ""
        for part in self.text.split("\r")[:-1]:
            line = part + line[len(part) :]
        return line.strip()


@contextmanager
def on_terminal(delay=0):
    terminal = Terminal()
    with open(terminal.writer, "w") as stream, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        patch.setattr(progress, "DELAY", delay)
        yield terminal
    os.close(terminal.reader)
    assert "stagec-progress" not in [thread.name for thread in threading.enumerate()]


def test_compiling_and_binding_show_a_line_and_erase_it(monkeypatch):
    spec, object_file = TensorType(DType.float32, [2]), machine.Parts.object_file

    def slow_object_file(parts):
        terminal.wait_for("assembly")
        return object_file(parts)

    class SlowWeights(dict):
        def __getitem__(self, name):
            if "assembly" in terminal.text:
                terminal.wait_for("binding weights")
            return super().__getitem__(name)

    monkeypatch.setattr(machine.Parts, "object_file", slow_object_file)
    weights = SlowWeights(slowly_bound=np.ones(2, np.float32))
    with on_terminal() as terminal:
        compilation.compile(lambda x: x + F.constant_external("slowly_bound", spec), weights)(spec)
        assert terminal.visible() == ""
    assert "stagec: compiling" in terminal.text
    assert "stagec: binding" in terminal.text


def test_an_error_erases_a_line_that_fits_and_has_no_control_characters():
    def fail():
        with showing_progress(lambda: "a\n\x1bb" + "c" * 200):
            terminal.wait_for("a??b")
            raise KeyError

    with on_terminal() as terminal:
        with pytest.raises(KeyError):
            fail()
        assert terminal.visible() == ""
    assert max(map(len, terminal.text.split("\r"))) < 80


def test_quick_work_shows_nothing():
    with on_terminal(delay=1000) as terminal:
        with showing_progress(lambda: "work"):
            pass
        terminal.visible()
    assert terminal.text == "\r$"


def test_a_pipe_gets_no_display(capfd):
    with showing_progress(lambda: "work"):
        assert "stagec-progress" not in [thread.name for thread in threading.enumerate()]
    assert capfd.readouterr().err == ""


@pytest.mark.filterwarnings("ignore:.*fork")
def test_displays_take_turns_and_a_forked_child_has_its_own():
    with on_terminal() as terminal, showing_progress(lambda: "first"):
        terminal.wait_for("first")
        with showing_progress(lambda: "second"):
            child = os.fork()
            if child == 0:
                asked = threading.Event()
                with showing_progress(lambda: asked.set() or "child"):
                    asked.wait(30)
                os._exit(0)
            terminal.wait_for("child")
            os.waitpid(child, 0)
        assert "second" not in terminal.text
