"""The code in docs/adding-an-op.md, and nothing else, adds an op that works everywhere."""

import re
import shutil

from tests.processes import ROOT, run_python

#: Each block of the page begins with a comment that names the file that it goes into.
BLOCK = re.compile(r"^```python\n# (\S+)\n(.*?)^```", re.MULTILINE | re.DOTALL)

USES = """
    from pathlib import Path

    import numpy as np
    import onnxruntime

    import stagec
    from stagec import Accelerator, Tensor, TensorType, compilation
    from stagec import functional as F
    from stagec.graph import OpCode, trace
    from tests.functional.test_neural import test_softsign
    from tests.helpers import assert_close, sample

    assert Path(stagec.__file__).is_relative_to(Path.cwd().resolve())
    test_softsign()

    x = sample(3, 9)
    expected = x / (1 + abs(x))
    assert_close(F.softsign(Tensor(x)).to_numpy(), expected)

    batched = compilation.stage(stagec.vmap(lambda row: F.softsign(row, knee=3)))(x)
    batched.save("softsign.mlir")
    assert '"stage.softsign"' in Path("softsign.mlir").read_text()
    compilation.parse(Path("softsign.mlir")).compile().export("softsign.stagec")
    assert_close(stagec.load("softsign.stagec")(x).to_numpy(), x / (3 + abs(x)))

    on_gpu = TensorType("float32", x.shape, Accelerator(0, arch="sm_80"))
    compilation.compile(F.softsign)(on_gpu).export("gpu.stagec")

    graph = trace(lambda x: x.astype("int32"), x)
    (cast,) = graph.find_nodes(OpCode.Cast)
    node = graph.add_node(OpCode.Softsign, [cast.input()])
    assert (node.op_code.value, node.attributes) == ("softsign", {"knee": 1.0})
    promoted = graph.add_node(OpCode.Softsign, [cast.output()], {"knee": 2})
    assert (promoted.output().type.dtype, promoted.attributes) == ("float32", {"knee": 2.0})
    graph.add_output(node.output(), "softsign")

    graph.visualize("softsign.dot")
    assert "Softsign" in Path("softsign.dot").read_text()
    graph.export_onnx("softsign.onnx")
    (exported,) = onnxruntime.InferenceSession("softsign.onnx").run(["softsign"], {"x": x})
    assert_close(exported, expected)
    print("works")
"""


def test_a_composite_takes_its_class_its_function_and_its_test(tmp_path):
    for folder in ("stagec", "dialects", "lowering", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    blocks = BLOCK.findall((ROOT / "docs/adding-an-op.md").read_text(encoding="utf-8"))
    assert len(blocks) == 3
    for name, code in blocks:
        file = tmp_path / name
        file.write_text(f"{file.read_text(encoding='utf-8')}\n\n{code}", encoding="utf-8")
    assert run_python(USES, root=tmp_path) == "works"
