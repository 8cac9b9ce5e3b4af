"""Everything that programs may use, as lines of text.

`python -m tests.compatibility.surface` adds the lines that `surface.txt` lacks. It removes none.
"""

import argparse
import dis
import enum
import importlib
import inspect
import itertools
import re
from pathlib import Path

from stagec.cli import make_parser
from stagec.errors import Location
from stagec.frontend.functions.data_types import FloatInfo, IntegerInfo
from stagec.frontend.jit.function import JitFunction
from stagec.onnx.backend import BackendRep
from stagec.runtime.executable import Stats
from stagec.runtime.profile import KernelTime, Profile
from stagec.runtime.weights.checkpoint import Checkpoint

RECORD = Path(__file__).with_name("surface.txt")
MODULES = [
    "stagec",
    "stagec.cache",
    "stagec.compilation",
    "stagec.extension",
    "stagec.functional",
    "stagec.graph",
    "stagec.graph.transforms",
    "stagec.nn",
    "stagec.onnx",
]
#: Classes that no module exports, but whose instances users are given.
_RETURNED = [
    FloatInfo,
    IntegerInfo,
    BackendRep,
    Checkpoint,
    JitFunction,
    KernelTime,
    Location,
    Profile,
    Stats,
]
#: Other classes whose instances only stagec makes.
_NOT_CALLED = re.compile(
    r"CompiledFunction|StagedGraph|Match|Node|Value|OnnxNode|Memory|Val"
    r"|.*(Kernel|Builder)|CacheInfo|ExtensionCacheStore"
)
#: The special methods that are not behaviour of their own.
_PLUMBING = re.compile(
    r"__((post_)?init|new|init_subclass|replace|repr|getnewargs|[gs]etstate|(set|del)attr"
    r"|getattribute|annotate_func)__"
)


def surface():
    """Each class is described once, under the first name that it has."""
    lines, names = [], {cls: f"<{cls.__name__}>" for cls in _RETURNED}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            if not inspect.isclass(value):
                lines.append(path + _signature(value))
            elif names.setdefault(value, path) != path:
                lines.append(f"{path} is {names[value]}")
    for cls, path in names.items():
        lines += _class_lines(cls, path, names)
    return sorted([*lines, *_command_lines("$ stagec", make_parser())])


def _signature(function):
    """Without annotations, which no caller can depend on."""
    if not (inspect.isroutine(function) or inspect.isclass(function)):
        return ""
    signature = inspect.signature(function)
    plain = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return re.sub(" at 0x[0-9a-f]+", "", str(inspect.Signature(plain)))


def _class_lines(cls, path, names):
    """What a public base class provides is listed there."""
    bases = [base for base in cls.__mro__[1:-1] if base in names or base.__module__ == "builtins"]
    own = [base for base in cls.__mro__ if not any(issubclass(known, base) for known in bases)]
    own = [base for base in own if base.__module__.startswith("stagec")]
    is_called = not (issubclass(cls, enum.Enum | Exception) or _NOT_CALLED.fullmatch(cls.__name__))
    yield path + (_signature(cls) if is_called and cls not in _RETURNED else "")
    for base in bases:
        if not any(base in other.__mro__[1:] for other in bases):
            yield f"{path} derives from {names.get(base, base.__name__)}"
    members = {name for base in own for name in _members(base)}
    for name in members:
        member = getattr(cls, name, None)
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        if not name.startswith("_"):
            yield f"{path}.{name}{_signature(member) if is_method else ''}"
        elif name.endswith("__") and is_method and not _PLUMBING.fullmatch(name):
            yield f"{path}.{name}"


def _members(cls):
    """The names in the class itself, and the attributes that its methods set."""
    yield from [*vars(cls), *inspect.get_annotations(cls)]
    for method in filter(inspect.isfunction, vars(cls).values()):
        code = dis.get_instructions(inspect.unwrap(method))
        for owner, step in itertools.pairwise(code):
            if step.opname == "STORE_ATTR" and "self" in owner.argrepr:
                yield step.argval


def _command_lines(command, parser):
    positionals = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from _command_lines(f"{command} {name}", subparser)
            continue
        spellings = action.option_strings or [f"<{action.dest}>"]
        yield from (f"{command} {flag} {one}" for flag in spellings for one in action.choices or ())
        yield from (f"{command} {flag}" for flag in action.option_strings)
        positionals += [] if action.option_strings else spellings
    yield " ".join([command, *positionals])


def recorded():
    return RECORD.read_text().splitlines()


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted({*recorded(), *surface()})))
