"""Finds the innermost loops in a CPU's assembly, and asks `llvm-mca` how fast they would run."""

import re
import subprocess
from importlib import resources
from typing import NamedTuple

from stagec.runtime.target import named_target

_LABEL = re.compile(r"(\.?\w+):")
_BRANCH = re.compile(r"(j\w+|b|b\.\w+|[ct]bn?z)\s.*?(\.LBB\w+)")
_MULTIPLY_ADD = re.compile(r"vfn?m(add|sub)\w+p[sd]|fml[as]\b|mulp[sd]")
_OTHER_ARITHMETIC = re.compile(r"v?(div|sub|max|min|cmp)\w*p[sd]|f(div|sub|max|min|cm)")


class Loop(NamedTuple):
    function: str
    instructions: list[str]
    #: The registers that point into the function's frame.
    frame: tuple[str, ...]

    @property
    def multiply_adds(self):
        return sum(bool(_MULTIPLY_ADD.match(line)) for line in self.instructions)

    @property
    def only_multiplies(self):
        """Whether it sums products, and does no other arithmetic on floats."""
        others = any(_OTHER_ARITHMETIC.match(line) for line in self.instructions)
        return self.multiply_adds > 0 and not others

    @property
    def stack_accesses(self):
        operands = [rf"[(\[]%?{register}\b" for register in self.frame]
        return [line for line in self.instructions if re.search("|".join(operands), line)]


def inner_loops(assembly):
    """The stretches from a label to a branch back to it, with no loop or call between."""
    function, lines, labels, frame = "", [], {}, ()
    for text in assembly.splitlines():
        line = " ".join(re.split(r"#\s|//", text)[0].split())
        if label := _LABEL.fullmatch(line):
            if not line.startswith("."):
                function, frame = label[1], ("rsp", "sp")
            labels[label[1]] = len(lines)
        elif line and not line.startswith("."):
            lines.append(line)
            if line == "movq %rsp, %rbp" or re.match("(mov|add) x29, sp", line):
                frame = (*frame, "rbp", "x29")
            if (branch := _BRANCH.match(line)) and branch[2] in labels:
                body = lines[labels[branch[2]] :]
                if not any(re.match(r"(callq|blr?)\s", line) for line in body):
                    yield Loop(function, body, frame)
                labels.clear()


def cycles_per_turn(loop, level, cpu):
    """What LLVM's model of `cpu` says that one turn of `loop` takes, if all loads hit."""
    turns, triple = 100, named_target(level).triple
    program = resources.files("llvm") / "bin" / "llvm-mca"
    command = [program, f"-mtriple={triple}", f"-mcpu={cpu}", f"-iterations={turns}"]
    source = "\n".join(loop.instructions[:-1])
    report = subprocess.run(command, input=source, capture_output=True, text=True, check=True)
    return int(re.search(r"Total Cycles:\s+(\d+)", report.stdout)[1]) / turns
