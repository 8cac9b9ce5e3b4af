"""Draws the graph of an artifact, a module or an ONNX model."""

from __future__ import annotations

import argparse
from pathlib import Path

from stagec.cli import programs
from stagec.support.files import check_is_no_input


def declare(parser: argparse.ArgumentParser) -> None:
    programs.declare_file(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        help="a .html, .dot, .svg, .png or .pdf file; by default FILE, ending in .html",
    )


def run(options: argparse.Namespace) -> None:
    graph = programs.open_graph(options.file)
    output = options.output or options.file.with_suffix(".html")
    check_is_no_input(output, [options.file])
    graph.visualize(output)
    print(f"wrote {output} ({output.stat().st_size} bytes)")
