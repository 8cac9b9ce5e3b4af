import pytest

from tests.processes import run_python

SCRIPT = """
import sys
import stagec
from stagec import TensorType, compilation, nn, load_weights, functional as F

model = nn.Sequential(nn.Linear(4, 4), F.relu, nn.Linear(4, 4))
staged = compilation.stage(model)(TensorType("float32", ["batch", 4]))
print(len(staged.weights), [name for name in sys.modules if name.split(".")[0] == "mlir"])
"""


def test_importing_and_tracing_leave_mlir_unloaded():
    assert run_python(SCRIPT) == "4 []"


def test_a_compile_imports_only_the_generators_that_it_needs():
    script = """
        import sys, numpy as np, stagec
        stagec.set_cache_bytes(0)
        stagec.compilation.compile(stagec.functional.cumulative_sum)(np.ones(3))
        names = ("scan", "sorting", "depthwise", "recurrence")
        print([name for name in names if f"stagec.compiler.codegen.cpu.{name}" in sys.modules])
    """
    assert run_python(script) == "['scan']"


WATCH_IMPORTS = """
    import sys
    from importlib import _bootstrap

    class Watcher:
        '''Python locks a submodule before it imports the package around it.'''

        waiting = set()

        def find_spec(self, name, path, target=None):
            package = name.rpartition(".")[0]
            if name in self.waiting and sys.modules[package].__spec__._initializing:
                print(name)
            if name.startswith("stagec."):
                locked = list(_bootstrap._module_locks)
                self.waiting.update(each for each in locked if each.startswith(f"{name}."))

    import numpy as np, stagec
    from stagec import Dim, compilation
    sys.meta_path.insert(0, Watcher())
"""
FIRST_USES = [
    "stagec.jit(lambda x: x + 1)(np.ones(2))",
    "stagec.nn, stagec.extension.Val, stagec.load, stagec.load_weights",
    "import stagec.extension",
    "import stagec.onnx",
    "Dim('n') / 2",
    "compilation.stage(lambda x: x)(np.ones(2)).graph.export_onnx(sys.argv[1])",
]


@pytest.mark.parametrize("use", FIRST_USES)
def test_a_package_is_imported_before_the_modules_that_it_imports(use, tmp_path):
    """Otherwise this thread and one that imports the package each hold a lock the other needs."""
    assert run_python(WATCH_IMPORTS, use, arguments=[tmp_path / "model.onnx"]) == ""


@pytest.mark.parametrize("statement", ["import stagec", "import stagec.compilation"])
def test_compilation_loads_on_first_use_however_it_is_reached(statement):
    script = f"""
import sys
{statement}
print("stagec.frontend.staged" in sys.modules, stagec.compilation.stage.__name__)
"""
    assert run_python(script) == f"{statement != 'import stagec'} stage"
