"""Checks and times stagec on a GPU, at once or through a bundle for another machine."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu import runner


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    here = commands.add_parser("here", help="compile for this machine's GPU, check and time")
    here.add_argument("--arch", help="compile for this arch, and not for the GPU's own")
    runner.declare_options(here)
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

    if options.command == "export":
        return export_bundle(options.folder, options.arch, options.only)
    with tempfile.TemporaryDirectory() as folder:
        return export_bundle(Path(folder), options.arch, "*") or runner.run(Path(folder), options)


if __name__ == "__main__":
    sys.exit(main())
