"""Takes the author's folders out of the source locations in the files that stagec writes."""

from __future__ import annotations

import os
import re
import sys
from functools import lru_cache
from pathlib import PurePath

from stagec.errors import Location

_FILE_IN_TEXT = re.compile(r'(?<=loc\(")[^"]+(?=":[0-9])')


def shareable(location: Location | None) -> Location | None:
    """`location` without the folders above the running script's, which may name its author.

    A file is named from the script's folder if it lies there, and otherwise by its name alone.
    """
    return location and Location(_shortened(location.file, _script()), location.line)


def shareable_text(module: str) -> str:
    """The same for the locations in MLIR text, which may come from any artifact."""
    script = _script()
    return _FILE_IN_TEXT.sub(lambda match: _shortened(match[0], script), module)


def _script() -> str | None:
    return getattr(sys.modules.get("__main__"), "__file__", None)


@lru_cache(maxsize=1024)
def _shortened(file: str, script: str | None) -> str:
    if not file.startswith((os.sep, os.pardir + os.sep)):
        return file
    path = PurePath(os.path.abspath(file))
    folder = path.parent if script is None else PurePath(os.path.abspath(script)).parent
    return str(path.relative_to(folder)) if path.is_relative_to(folder) else path.name
