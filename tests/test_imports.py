import subprocess
import sys
from pathlib import Path

SCRIPT = """
import sys
import stagec
from stagec import TensorType, compilation, nn, load_weights, functional as F

model = nn.Sequential(nn.Linear(4, 4), F.relu, nn.Linear(4, 4))
staged = compilation.stage(model)(TensorType("float32", ["batch", 4]))
print(len(staged.weights), [name for name in sys.modules if name.split(".")[0] == "mlir"])
"""


def test_importing_and_tracing_leave_mlir_unloaded():
    root = Path(__file__).parents[1]
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=root, text=True)
    assert output.strip() == "4 []"
