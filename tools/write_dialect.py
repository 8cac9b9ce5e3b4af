"""Writes dialects/stage.irdl.mlir from the classes of the ops. `make dialect` runs it."""

from stagec.ir.mlir.dialect import dialect_file
from stagec.support import resources

if __name__ == "__main__":
    resources.path("dialects/stage.irdl.mlir").write_text(dialect_file(), encoding="utf-8")
