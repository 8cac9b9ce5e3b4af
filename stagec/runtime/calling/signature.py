"""How a program's Python arguments and results map to the flat ones of its entry graph."""

from __future__ import annotations

import collections
import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stagec.errors import InvalidTypeError, InvalidValueError, ParseError
from stagec.ir.caching import computed_once
from stagec.ir.graph import Graph, Module
from stagec.ir.types import ShapedType
from stagec.runtime.arrays.host import is_array
from stagec.runtime.calling import statics, trees, unpacking
from stagec.runtime.calling.statics import Static
from stagec.runtime.calling.trees import Branch, Tree


@dataclass(frozen=True)
class Signature:
    """The structure of the arguments and of the result.

    `arguments` has an entry for each argument, under its parameter's name. The first
    `positional_count` may be passed by position. `number_results` are the positions of the
    entry's results that the caller gets as Python numbers, because they were dims.
    """

    arguments: Mapping[str, Tree]
    positional_count: int
    result: Tree
    number_results: tuple[int, ...] = ()

    @staticmethod
    def flat(entry: Graph) -> Signature:
        """Positional tensors in, and one tensor or a tuple of them out."""
        names = [unnamed_argument(position) for position in range(len(entry.parameters))]
        signature = Signature.named(names, len(entry.results))
        return dataclasses.replace(signature, result=None) if len(entry.results) == 1 else signature

    @staticmethod
    def named(inputs: Sequence[str], output_count: int) -> Signature:
        """Tensors in, by position or by these names, and a tuple of them out."""
        result = Branch("tuple", tuple, (), (None,) * output_count)
        return Signature(dict.fromkeys(inputs), len(inputs), result)

    @staticmethod
    def read(module: Module) -> Signature:
        """The signature that `module` carries, checked against its entry; flat if it has none."""
        entry = module.entry
        if module.signature is None:
            return Signature.flat(entry)
        results = [value.type for value in entry.results]
        return Signature.parse(module.signature, entry.name, len(entry.parameters), results)

    @staticmethod
    def parse(text: str, name: str, parameters: int, results: Sequence[ShapedType]) -> Signature:
        """The inverse of `to_json`, for a function with this many parameters and these results."""
        try:
            signature = Signature._from_json(json.loads(text))
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            raise ParseError(f"the module's signature is malformed: {error}") from None
        inputs, outputs = len(signature.paths), len(list(trees.leaf_paths(signature.result, "")))
        scalars = {position for position, type in enumerate(results) if not type.shape}
        has_counts = (inputs, outputs) == (parameters, len(results))
        if not has_counts or not scalars.issuperset(signature.number_results):
            raise ParseError(
                f"the module's signature describes {inputs} arguments and {outputs} results, "
                f"which do not fit the {parameters} and {len(results)} of {name}; "
                "remove the signature to call it with flat arguments"
            )
        return signature

    @staticmethod
    def _from_json(data: object) -> Signature:
        match data:
            case {
                "arguments": dict(arguments),
                "positional": int(count),
                "result": result,
                "numbers": list(numbers),
            } if 0 <= count <= len(arguments) and all(type(number) is int for number in numbers):
                read = {name: _tree_from_json(tree) for name, tree in arguments.items()}
                return Signature(read, count, _tree_from_json(result), tuple(numbers))
        raise ValueError("it needs arguments, positional, result and numbers")

    def to_json(self) -> str:
        """The text for `Module.signature`."""
        data = {
            "arguments": {name: _tree_to_json(tree) for name, tree in self.arguments.items()},
            "positional": self.positional_count,
            "result": _tree_to_json(self.result),
            "numbers": self.number_results,
        }
        return json.dumps(data, separators=(",", ":"))

    @computed_once
    def paths(self) -> list[str]:
        """Where each of the entry's parameters lies in the arguments."""
        return argument_paths(self.arguments)

    @computed_once
    def flat_count(self) -> int | None:
        """The number of arguments, if each is a tensor that may be passed by position."""
        tensors = sum(tree is None for tree in self.arguments.values())
        return tensors if tensors == len(self.arguments) == self.positional_count else None

    @computed_once
    def _unpack(self) -> unpacking.Unpacker | None:
        """The quick way to the leaves of positional arguments, if there is one."""
        staged = list(self.arguments.values())
        is_suitable = len(staged) == self.positional_count and all(map(unpacking.suitable, staged))
        return unpacking.Unpacker(staged) if is_suitable else None

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """What a call passes for each of the entry's parameters. Checks nesting and statics."""
        if len(args) == self.flat_count and not kwargs:
            return args
        if not kwargs and self._unpack and (leaves := self._unpack(args)) is not None:
            return leaves
        given = dict(zip(self.arguments, args, strict=False), **kwargs)
        if (
            len(args) > self.positional_count
            or len(given) != len(args) + len(kwargs)
            or given.keys() != self.arguments.keys()
        ):
            raise self._wrong_arguments(len(args), list(kwargs))
        found: list[Any] = []
        for name, tree in self.arguments.items():
            _collect(tree, given[name], name, found)
        return found

    def nest_arguments(self, leaves: Sequence[object]) -> dict[str, Any]:
        """The inverse of `leaves`: a call's arguments by keyword, the static ones included."""
        remaining = iter(leaves)
        return {name: trees.unflatten(tree, remaining) for name, tree in self.arguments.items()}

    def _wrong_arguments(self, count: int, keywords: list[str]) -> InvalidTypeError:
        names = list(self.arguments)
        if self.positional_count < len(names):
            names.insert(self.positional_count, "*")
        return InvalidTypeError(
            f"the function was staged with {len(self.arguments)} arguments ({', '.join(names)}), "
            f"but the call passes {count} by position and {keywords or 'none'} by keyword; "
            "each call repeats every argument, static ones too"
        )


def unnamed_argument(position: int) -> str:
    """What a positional argument is called if its parameter has no name."""
    return f"args[{position}]"


def argument_paths(arguments: Mapping[str, Tree]) -> list[str]:
    """The path of each leaf of the arguments."""
    return [path for name, tree in arguments.items() for path in trees.leaf_paths(tree, name)]


def _collect(tree: Tree, value: Any, path: str, found: list[Any]) -> None:
    """Adds the leaves of `value` to `found`, and refuses a value that `tree` does not describe."""
    if tree is None:
        found.append(value)
    elif isinstance(tree, Static):
        _check_static(tree, value, path)
    else:
        entries = _entries(tree, value, path)
        for position, (child, entry) in enumerate(zip(tree.children, entries, strict=True)):
            if child is None:  # This spares a leaf the making of its path.
                found.append(entry)
            else:
                _collect(child, entry, path + trees.step_to(tree, position), found)


def _check_static(staged: Static, value: object, path: str) -> None:
    if value is staged.value and staged.is_plain:
        return
    is_equal = Static(value) == staged
    if is_equal or value is staged.value:
        changes = staged.deep_changes(value, path)
        if is_equal and not changes:
            return
        change = "; ".join(changes) or f"it is {Static(value).text}, and was {staged.text}"
        raise InvalidValueError(
            f"the static argument {path} has changed since staging: {change}; stage the function "
            "again, or use stagec.jit, which does so by itself"
        )
    given = "an array" if is_array(value) else repr(Static(value))
    raise InvalidValueError(
        f"argument {path} is static: it was staged as {staged!r}, but the call passes {given}; "
        "stage the function again, or stage this argument as a TensorType"
    )


def _entries(branch: Branch, value: Any, path: str) -> Sequence[Any]:
    """The entries of a container, in the order in which they were staged."""
    is_record = branch.kind in ("namedtuple", "dataclass")
    has_own_class = is_record and not issubclass(branch.cls, _StandIn)
    if trees.kind_of(value) != branch.kind or (has_own_class and type(value) is not branch.cls):
        raise InvalidTypeError(
            f"argument {path} was staged as a {branch.cls.__name__}, "
            f"but the call passes a {type(value).__name__}"
        )
    keys, entries = trees.contents(value, branch.kind)
    if branch.kind in ("tuple", "list"):
        if len(entries) != len(branch.children):
            raise InvalidTypeError(
                f"argument {path} was staged with {len(branch.children)} entries, "
                f"but the call passes {len(entries)}"
            )
        return entries
    by_key = dict(zip(map(Static, keys), entries, strict=True))
    if by_key.keys() != set(branch.keys):
        raise InvalidTypeError(
            f"argument {path} was staged with the keys {list(branch.keys)}, "
            f"but the call passes {list(by_key)}"
        )
    return [by_key[key] for key in branch.keys]


class _StandIn:
    """Marks a class that was made for a record of which only the field names are known."""

    __slots__ = ()


def _tree_to_json(tree: Tree) -> Any:
    """`tree` as JSON data. It names a record's class, but reading imports none."""
    if tree is None:
        return "tensor"
    if isinstance(tree, Static):
        return statics.to_json(tree)
    children = [_tree_to_json(child) for child in tree.children]
    if tree.kind in ("tuple", "list"):
        return {tree.kind: children}
    if tree.kind == "dict":
        return {"dict": children, "keys": [_tree_to_json(key) for key in tree.keys]}
    return {tree.kind: children, "name": tree.cls.__name__, "fields": [k.value for k in tree.keys]}


def _tree_from_json(data: object) -> Tree:
    """The inverse of `_tree_to_json`. Other data raises `ValueError` or `TypeError`."""
    match data:
        case "tensor":
            return None
        case {"tuple": list(children)}:
            return _branch("tuple", tuple, [], children)
        case {"list": list(children)}:
            return _branch("list", list, [], children)
        case {"dict": list(children), "keys": list(keys)} if len(keys) == len(children):
            return _branch("dict", dict, [*map(statics.from_json, keys)], children)
        case {"namedtuple": list(children), "name": str(name), "fields": list(fields)}:
            _check_fields(fields, children)
            base = collections.namedtuple("Record", fields, rename=True)  # type: ignore[misc]
            return _branch("namedtuple", type(name, (base, _StandIn), {}), fields, children)
        case {"dataclass": list(children), "name": str(name), "fields": list(fields)}:
            _check_fields(fields, children)
            cls = dataclasses.make_dataclass(name, fields, bases=(_StandIn,))
            return _branch("dataclass", cls, fields, children)
    return Static(statics.from_json(data))


def _branch(kind: trees.Kind, cls: type, keys: list[object], children: list[object]) -> Branch:
    return Branch(kind, cls, tuple(map(Static, keys)), tuple(map(_tree_from_json, children)))


def _check_fields(fields: list[object], children: list[object]) -> None:
    if len(fields) != len(children) or not all(isinstance(field, str) for field in fields):
        raise ValueError(f"{fields!r} are not the names of {len(children)} fields")
