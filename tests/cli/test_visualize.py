"""What the command `visualize` draws."""

import onnx

from stagec.cli import main
from tests.helpers import sample
from tests.onnx.texts import parsed


def test_the_layers_of_an_onnx_model_are_one_shared_body(tmp_path):
    layer = "a{0} = MatMul(x{0}, w{0})  b{0} = Tanh(a{0})  c{0} = Sin(b{0})  x{1} = Add(x{0}, c{0})"
    nodes = "\n".join(layer.format(number, number + 1) for number in range(6))
    weights = {f"w{number}": sample(8, 8, seed=number) for number in range(6)}
    model = parsed(f"g (float[n, 8] x0) => (float[n, 8] x6) {{ {nodes} }}", **weights)
    onnx.save(model, tmp_path / "model.onnx")
    assert main(["visualize", str(tmp_path / "model.onnx"), "-o", str(tmp_path / "m.dot")]) == 0
    picture = (tmp_path / "m.dot").read_text()
    assert "\N{MULTIPLICATION SIGN}6" in picture
    assert sum("Tanh" in line for line in picture.splitlines()) == 1
