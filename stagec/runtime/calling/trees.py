"""Nested arguments and results, taken apart into a structure and its leaves, and rebuilt."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

from stagec.errors import InvalidValueError
from stagec.ir.limits import MAX_TREE_DEPTH
from stagec.ir.types import DeviceRef, ShapedType
from stagec.runtime.calling.statics import Absent, Static

Kind: TypeAlias = Literal["tuple", "list", "dict", "namedtuple", "dataclass"]


class Branch(NamedTuple):
    """A container. `keys` are a dict's keys or a record's field names, and `cls` its class."""

    kind: Kind
    cls: Any
    keys: tuple[Static, ...]
    children: tuple[Tree, ...]
    default_factory: Static | None = None


#: A structure, in which None marks the place of a leaf.
Tree: TypeAlias = Branch | Static | None

_KINDS: dict[type, Kind] = {
    tuple: "tuple",
    list: "list",
    dict: "dict",
    OrderedDict: "dict",
    defaultdict: "dict",
}


def kind_of(value: object) -> Kind | None:
    """The kind of container that `value` is, if it is one."""
    cls = type(value)
    if cls in _KINDS:
        return _KINDS[cls]
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        return "namedtuple"
    if dataclasses.is_dataclass(cls) and not isinstance(value, ShapedType | DeviceRef | Absent):
        return "dataclass"
    if isinstance(value, dict | list) and not getattr(value, "__dict__", None):
        return "dict" if isinstance(value, dict) else "list"
    return None


def contents(container: Any, kind: Kind) -> tuple[Sequence[Any], Sequence[Any]]:
    """A container's keys, of which a tuple or list has none, and its entries."""
    if kind == "dict":
        return list(container), list(container.values())
    if kind == "dataclass":
        names = _attribute_names(container)
        return names, [getattr(container, name) for name in names]
    return container._fields if kind == "namedtuple" else (), tuple(container)


def _attribute_names(record: Any) -> list[str]:
    """A dataclass's fields, and what else its `__post_init__` or its user has set."""
    fields = [field.name for field in dataclasses.fields(record) if hasattr(record, field.name)]
    return fields + [
        name
        for name in getattr(record, "__dict__", ())
        if name not in fields and not isinstance(getattr(type(record), name, None), cached_property)
    ]


def fill(container: Any, keys: Sequence[Any], entries: Sequence[Any]) -> None:
    """Replaces the contents of a list, a dict or a dataclass."""
    if isinstance(container, list):
        container[:] = entries
    elif kind_of(container) == "dict":
        container.clear()
        container.update(zip(keys, entries, strict=True))
    else:
        getattr(container, "__dict__", {}).clear()
        for name, entry in zip(keys, entries, strict=True):
            object.__setattr__(container, name, entry)


def flatten(
    value: object, is_leaf: Callable[[Any], bool], *, wrappers: int = 0
) -> tuple[Tree, list[Any]]:
    """The structure of `value`, and its leaves in order. Whatever else it holds is static.

    The outermost `wrappers` levels are not the user's, and do not count as depth.
    """
    leaves: list[Any] = []

    def visit(value: Any, room: int) -> Tree:
        if is_leaf(value):
            leaves.append(value)
            return None
        kind = kind_of(value)
        if kind is None:
            return Static(value)
        if not room:
            raise RecursionError
        keys, entries = contents(value, kind)
        factory = Static(value.default_factory) if isinstance(value, defaultdict) else None
        children = tuple([visit(entry, room - 1) for entry in entries])
        return Branch(kind, type(value), tuple(map(Static, keys)), children, factory)

    try:
        return visit(value, MAX_TREE_DEPTH + wrappers), leaves
    except RecursionError:
        raise InvalidValueError(
            f"an argument or a result contains itself, or nests more than {MAX_TREE_DEPTH} deep"
        ) from None


def unflatten(tree: Tree, leaves: Iterator[Any]) -> Any:
    """The value with this structure and these leaves. No `__init__` runs again."""
    if tree is None:
        return next(leaves)
    if isinstance(tree, Static):
        return tree.value
    entries = [unflatten(child, leaves) for child in tree.children]
    if tree.kind in ("tuple", "namedtuple"):
        return tuple.__new__(tree.cls, entries)
    container = (object if tree.kind == "dataclass" else tree.cls).__new__(tree.cls)
    if tree.default_factory is not None:
        container.default_factory = tree.default_factory.value
    fill(container, [key.value for key in tree.keys], entries)
    return container


def leaves_of(tree: Tree, value: Any) -> list[Any]:
    """The leaves of a value that `unflatten` has made with this structure."""
    if not isinstance(tree, Branch):
        return [value] if tree is None else []
    _, entries = contents(value, tree.kind)
    return [leaf for leaves in map(leaves_of, tree.children, entries) for leaf in leaves]


def in_order_of(tree: Tree, value: Any) -> Any:
    """A copy of `value` whose dicts have their keys in the order of `tree`, where the two agree."""
    if not isinstance(tree, Branch) or type(value) is not tree.cls:
        return value
    keys, entries = contents(value, tree.kind)
    by_key = dict(zip(map(Static, keys), entries, strict=False))
    if len(entries) != len(tree.children) or by_key.keys() != set(tree.keys):
        return value
    ordered = [by_key[key] for key in tree.keys] or entries
    outermost = tree._replace(children=(None,) * len(entries))
    return unflatten(outermost, map(in_order_of, tree.children, ordered))


def walk(tree: Tree) -> Iterator[Tree]:
    """Every part of a structure, its keys included, parents first."""
    yield tree
    if isinstance(tree, Branch):
        yield from tree.keys
        if tree.default_factory is not None:
            yield tree.default_factory
        for child in tree.children:
            yield from walk(child)


def step_to(branch: Branch, position: int) -> str:
    """How Python reaches a child of `branch`: `[0]`, `['key']` or `.field`."""
    if branch.kind in ("tuple", "list"):
        return f"[{position}]"
    key = branch.keys[position]
    return f"[{key!r}]" if branch.kind == "dict" else f".{key.value}"


def leaf_paths(tree: Tree, path: str) -> Iterator[str]:
    """The path of each leaf of the value at `path`."""
    if tree is None:
        yield path
    elif isinstance(tree, Branch):
        for position, child in enumerate(tree.children):
            yield from leaf_paths(child, path + step_to(tree, position))


def sketch(tree: Tree) -> str:
    """A structure as messages show it: `(tensor, {'key': tensor})`."""
    return repr(unflatten(tree, iter(lambda: ..., None))).replace("Ellipsis", "tensor")
