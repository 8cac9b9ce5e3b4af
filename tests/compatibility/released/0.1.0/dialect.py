import numpy as np
from stagec import compilation

staged = compilation.parse("""
!rows = tensor<?x2xf32, ["batch", 2]>

module attributes {stage.dims = {batch = [1, 64]}} {
  func.func @main(%x: !rows) -> !rows {
    %0 = call @scale(%x) {stage.prefix = "first."} : (!rows) -> !rows
    %1 = call @scale(%0) {stage.prefix = "second."} : (!rows) -> !rows
    return %1 : !rows
  }
  func.func private @scale(%x: !rows) -> !rows {
    %w = "stage.weight"() {weight_name = "w", is_placeholder = true} : () -> tensor<2xf32>
    %y = "stage.multiply"(%x, %w) : (!rows, tensor<2xf32>) -> !rows
    return %y : !rows
  }
}
""")
run = staged.compile({"first.w": np.float32([1, 2]), "second.w": np.float32([3, 4])})
assert run(np.ones((1, 2), np.float32)).to_numpy().tolist() == [[3, 8]]
assert str(compilation.parse(str(staged))) == str(staged)

from pathlib import Path

import numpy as np
from stagec import Tensor, TensorType, compilation

table = Tensor(np.arange(100_000, dtype=np.float32))
staged = compilation.stage(lambda x: x + table)(TensorType("float32", []))
file = Path("table.mlirbc")
staged.save(file)
assert len(str(staged)) < 5_000 < file.stat().st_size
assert compilation.parse(file).weights == {}
