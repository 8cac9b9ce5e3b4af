"""Exports the GPU checks and benchmarks as a bundle, or runs such a bundle."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from benchmarks.gpu import runner


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    export = commands.add_parser("export", help="write a bundle; it needs MLIR, and no GPU")
    export.add_argument("folder", type=Path)
    export.add_argument("--arch", default="sm_90", help="the oldest GPU that will run it")
    export.add_argument("--only", default="*", help="a glob pattern for the cases")
    run = commands.add_parser("run", help="run a bundle, as `python FOLDER` does")
    run.add_argument("folder", type=Path)
    runner.declare_options(run)
    options = parser.parse_args()
    if options.command == "run":
        return runner.run(options.folder, options)
    from benchmarks.gpu.exporting import export_bundle

    return export_bundle(options.folder, options.arch, options.only)


if __name__ == "__main__":
    sys.exit(main())
