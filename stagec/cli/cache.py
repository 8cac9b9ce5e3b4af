"""Shows or empties the cache on disk."""

from __future__ import annotations

import argparse

from stagec import cache
from stagec.cli.printing import print_facts
from stagec.support import config


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["info", "clear"], default="info")


def run(options: argparse.Namespace) -> None:
    if options.action == "clear":
        cache.clear()
    held = cache.info()
    print_facts(
        {
            "folder": config.get_cache_dir(),
            "entries": held.entries,
            "bytes": held.bytes,
            "bound": config.get_cache_bytes() or "0 (switched off)",
        }
    )
