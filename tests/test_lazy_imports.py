"""The two rules for an import in a function, by a statement or by `importlib.import_module`.

It stands under `with importing:`, so that a fork waits for it. And it puts off a heavy dependency:
it loads one that its own module has not loaded already.
"""

import ast
import textwrap
from functools import cache
from typing import NamedTuple

import pytest

from tests.processes import ROOT

HEAVY = {
    # MLIR and LLVM
    "llvmlite",
    "mlir",
    "stagec.compiler.codegen",
    "stagec.compiler.driver",
    "stagec.compiler.lowering",
    "stagec.ir.mlir",
    "stagec.support.llvm",
    # The GPU's back end
    "cuda",
    "stagec.compiler.codegen.gpu",
    "stagec.compiler.lowering.nvvm",
    "stagec.runtime.cuda",
    # ONNX
    "onnx",
    "stagec.onnx",
    # Other libraries
    "gguf",
    "importlib.metadata",
    "msgspec",
    "networkx",
    "opt_einsum",
    "torch",
}
#: The target of an `import_module` whose argument is computed.
COMPUTED = "a computed name"
#: These load what their tables name on first use: the larger public names, and the generators.
WITH_TABLES = ("stagec", "stagec.compiler.codegen.cpu.generators")


class Import(NamedTuple):
    target: str
    line: int
    is_in_function: bool
    is_guarded: bool


def targets_of(node):
    """What a node imports. For `from a import b` that is `a.b`, whether `b` is a module or not."""
    match node:
        case ast.Import(names=names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module=module, names=names):
            return [f"{module}.{alias.name}" for alias in names]
        case ast.Call(func=function, args=[name, *_]):
            if ast.unparse(function) in ("importlib.import_module", "__import__"):
                return [name.value if isinstance(name, ast.Constant) else COMPUTED]
    return []


def imports_in(node, is_in_function=False, is_guarded=False):
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    for target in targets_of(node):
        yield Import(target, node.lineno, is_in_function, is_guarded)
    is_in_function |= isinstance(node, ast.FunctionDef | ast.Lambda)
    if isinstance(node, ast.With):
        is_guarded |= any(ast.unparse(item).lstrip("_") == "importing" for item in node.items)
    for child in ast.iter_child_nodes(node):
        yield from imports_in(child, is_in_function, is_guarded)


def module_name(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


@cache
def imports_by_module():
    files = (ROOT / "stagec").rglob("*.py")
    return {module_name(file): list(imports_in(ast.parse(file.read_bytes()))) for file in files}


@cache
def heavy_loaded_by(target):
    """The heavy dependencies that are loaded once `target` has been imported."""
    loaded, waiting = set(), [target]
    while waiting:
        name = waiting.pop()
        if name and name not in loaded:
            loaded.add(name)
            waiting.append(name.rpartition(".")[0])
            imports = imports_by_module().get(name, ())
            waiting += [each.target for each in imports if not each.is_in_function]
    return loaded & HEAVY


def imports_in_functions():
    modules = imports_by_module().items()
    return [(name, each) for name, imports in modules for each in imports if each.is_in_function]


def described(found):
    return sorted(f"{module}:{each.line} imports {each.target}" for module, each in found)


def test_a_fork_knows_of_each_import_in_a_function():
    unguarded = [(module, each) for module, each in imports_in_functions() if not each.is_guarded]
    assert described(unguarded) == []


def test_each_import_in_a_function_puts_off_a_heavy_dependency():
    needless = [
        (module, each)
        for module, each in imports_in_functions()
        if heavy_loaded_by(each.target) <= heavy_loaded_by(module)
        and not (module in WITH_TABLES and each.target == COMPUTED)
    ]
    assert described(needless) == []


def test_import_module_is_called_by_its_full_name():
    """Under another name, the tests above would miss it."""
    imports = [(name, each) for name, found in imports_by_module().items() for each in found]
    assert described(x for x in imports if x[1].target == "importlib.import_module") == []


def test_importing_the_package_loads_nothing_heavy():
    assert heavy_loaded_by("stagec") == set()


@pytest.mark.parametrize(
    ("statement", "target"),
    [
        ("import a.b", "a.b"),
        ("from a import b", "a.b"),
        ("importlib.import_module('a.b')", "a.b"),
        ("importlib.import_module(name)", COMPUTED),
    ],
)
def test_each_way_to_import_is_seen(statement, target):
    source = textwrap.dedent(f"""\
        {statement}
        def load():
            {statement}
            with importing:
                {statement}
    """)
    assert list(imports_in(ast.parse(source))) == [
        Import(target, 1, is_in_function=False, is_guarded=False),
        Import(target, 3, is_in_function=True, is_guarded=False),
        Import(target, 5, is_in_function=True, is_guarded=True),
    ]
