"""Source locations as the files that stagec writes hold them."""

from __future__ import annotations

import os
import sys
from functools import lru_cache
from pathlib import PurePath

from stagec.errors import Location


def shareable(location: Location | None) -> Location | None:
    """`location` with no folder above the running script's, as those would tell of its author.

    A file is named from the script's folder if it lies there, and otherwise by its name alone.
    """
    if location is None:
        return None
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    return Location(_shortened(location.file, script), location.line)


@lru_cache(maxsize=1024)
def _shortened(file: str, script: str | None) -> str:
    if not file.startswith((os.sep, os.pardir + os.sep)):
        return file
    path = PurePath(os.path.abspath(file))
    folder = path.parent if script is None else PurePath(os.path.abspath(script)).parent
    return str(path.relative_to(folder)) if path.is_relative_to(folder) else path.name
