"""The class behind each family id: one that this process defines, or an installed package's."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from stagec.errors import InvalidValueError, MissingExtensionError
from stagec.ir.extensions import payloads
from stagec.ir.extensions.definition import Definition
from stagec.support.forks import importing

ENTRY_POINT_GROUP = "stagec.extensions"

_VERSIONED = re.compile(r"(.+)\.v[0-9]+")

#: The class that each family id belongs to.
classes: dict[str, type] = {}


def check_id(family: str) -> None:
    """Demands a name and a version."""
    if not (_VERSIONED.fullmatch(family) and family.isprintable()):
        raise InvalidValueError(
            f"a family id is a name and a version, such as 'package.op.v1', not {family!r}"
        )


def rebuild(family: str, payload: str) -> Any:
    """The op that a module or an artifact names."""
    return payloads.decode(find(family), family, payload)


def define(family: str, payload: str) -> Definition:
    """The definition of the op that a module names."""
    definition: Definition = rebuild(family, payload)._define()
    return definition


def find(family: str) -> type:
    """The family's class. Only if there is none yet are the entry points of packages loaded."""
    failures = [] if family in classes else list(_load_entry_points(family))
    if family in classes:
        return classes[family]
    others = sorted(known for known in list(classes) if _name_of(known) == _name_of(family))
    if others:
        advice = f"there is only {', '.join(map(repr, others))}, which is another version of it"
    else:
        advice = "import the module that defines it, or install its package"
    message = f"the extension family {family!r} is needed, but missing; {advice}"
    raise MissingExtensionError("\n".join([message, *failures]))


def _load_entry_points(family: str) -> Iterator[str]:
    """Loads entry points until one brings the family. Says why any of them cannot be loaded."""
    with importing:
        from importlib.metadata import entry_points

    points = entry_points(group=ENTRY_POINT_GROUP)
    for point in sorted(points, key=lambda point: not family.startswith(point.name)):
        try:
            point.load()
        except Exception as error:
            yield f"the entry point {point.name!r} cannot be loaded: {error!r}"
        if family in classes:
            return


def _name_of(family: str) -> str:
    return family.rpartition(".v")[0] or family
