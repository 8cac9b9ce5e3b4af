"""Structures as JSON data. Reading imports no class: records get stand-ins with their fields."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any

from stagec.runtime.calling import statics
from stagec.runtime.calling.statics import Static
from stagec.runtime.calling.trees import Branch, Tree


class StandIn:
    """Marks a class that was made for a record of which only the field names are known."""

    __slots__ = ()


def to_json(tree: Tree) -> Any:
    """`tree` as lists, strings and numbers."""
    if tree is None:
        return "tensor"
    if isinstance(tree, Static):
        return statics.to_json(tree)
    children = [to_json(child) for child in tree.children]
    if tree.kind in ("tuple", "list"):
        return {tree.kind: children}
    if tree.kind == "dict":
        return {"dict": children, "keys": [to_json(key) for key in tree.keys]}
    return {tree.kind: children, "name": tree.cls.__name__, "fields": [k.value for k in tree.keys]}


def from_json(data: object) -> Tree:
    """The inverse of `to_json`. Other data raises `ValueError` or `TypeError`."""
    match data:
        case "tensor":
            return None
        case {"tuple": list(children)}:
            return Branch("tuple", tuple, (), _read_all(children))
        case {"list": list(children)}:
            return Branch("list", list, (), _read_all(children))
        case {"dict": list(children), "keys": list(keys)} if len(keys) == len(children):
            read_keys = tuple(Static(statics.from_json(key)) for key in keys)
            return Branch("dict", dict, read_keys, _read_all(children))
        case {"namedtuple": list(children), "name": str(name), "fields": list(fields)}:
            base = collections.namedtuple("Record", fields, rename=True)  # type: ignore[misc]
            cls = type(name, (base, StandIn), {})
            return Branch("namedtuple", cls, _field_keys(fields, children), _read_all(children))
        case {"dataclass": list(children), "name": str(name), "fields": list(fields)}:
            names = _field_keys(fields, children)
            cls = dataclasses.make_dataclass(name, fields, bases=(StandIn,))
            return Branch("dataclass", cls, names, _read_all(children))
    return Static(statics.from_json(data))


def _read_all(children: list[object]) -> tuple[Tree, ...]:
    return tuple(map(from_json, children))


def _field_keys(fields: list[object], children: list[object]) -> tuple[Static, ...]:
    if len(fields) != len(children) or not all(isinstance(field, str) for field in fields):
        raise ValueError(f"{fields!r} are not the names of {len(children)} fields")
    return tuple(map(Static, fields))
