"""Adding operators by tracing a function, and swapping a part of the graph for them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from stagec.graph.core.order import by_rank, needed_from
from stagec.graph.core.records import NodeRecord, ValueRecord
from stagec.graph.edits.checks import (
    check_independent,
    check_not_buffer,
    check_removable,
    first_reader,
    move_reads,
)
from stagec.graph.edits.recording import record_function
from stagec.graph.errors import InvalidArgumentError
from stagec.graph.part import GraphPart
from stagec.graph.views import Value


class Replacing(GraphPart):
    """The edits that are written as Python functions of tensors."""

    def insert(self, fn: Callable[..., Any], inputs: Iterable[Value] | None) -> list[Value]:
        """Traces `fn` on one tensor for each of `inputs`. Gives its results, as yet unread.

        `fn` returns a tensor or a sequence of them. A constant scalar reaches it with its data.
        """
        with self._editing("insert()") as store:
            values = self._value_records(inputs, "inputs")
            return [Value(value) for value in record_function(store, fn, values)]

    def replace(
        self,
        old_outputs: Iterable[Value] | None,
        fn: Callable[..., Any],
        inputs: Iterable[Value] | None,
    ) -> list[Value]:
        """Inserts `fn`, and gives each of its results the readers of one of `old_outputs`.

        The operators between `inputs` and `old_outputs` go, with whatever only they read.
        """
        with self._editing("replace()") as store:
            olds = self._value_records(old_outputs, "old_outputs")
            values = self._value_records(inputs, "inputs")
            _check_old_outputs(olds, values)
            region = _region(olds, values)
            _check_self_contained(region, olds)
            news = record_function(store, fn, values)
            if len(news) != len(olds):
                raise InvalidArgumentError(
                    f"fn returns {len(news)} values in place of {len(olds)} old outputs"
                )
            for old, new in zip(olds, news, strict=True):
                move_reads(old, new)
            store.remove_unread(region, spared={value.node for value in values if value.node})
            return [Value(value) for value in news]


def _check_old_outputs(olds: Sequence[ValueRecord], inputs: Sequence[ValueRecord]) -> None:
    if not olds:
        raise InvalidArgumentError("replace() needs at least one old output")
    for position, old in enumerate(olds):
        check_not_buffer(old, "which cannot be replaced")
        if old.node is None or old.is_input:
            kind = "a constant" if old.node is None else "a graph input"
            raise InvalidArgumentError(
                f"the old output {old.name!r} is {kind}; use replace_all_uses_with() for that"
            )
        if old in olds[:position]:
            raise InvalidArgumentError(f"the old output {old.name!r} is listed twice")
        if old in inputs:
            raise InvalidArgumentError(f"the old output {old.name!r} is also one of the inputs")
    for old in olds:
        readers = {node for node, _ in old.uses}
        for value in inputs:
            check_independent(value, readers, old)


def _region(olds: Sequence[ValueRecord], inputs: Sequence[ValueRecord]) -> list[NodeRecord]:
    """The operators that compute `olds` from `inputs`, but for those that an input needs."""
    sources, makers = set(inputs), {value.node for value in inputs if value.node is not None}
    # Nothing that runs before the first reader of an input is computed from one.
    start = min((node.rank for value in inputs for node, _ in value.uses), default=None)
    behind: set[NodeRecord] = set()
    pending = [old.node for old in olds]
    while pending and start is not None:
        node = pending.pop()
        if node is not None and node.rank >= start and node not in behind:
            behind.add(node)
            pending += [value.node for _, value in node.reads() if value not in sources]

    computed: dict[NodeRecord, None] = {}
    for node in sorted(behind, key=by_rank):
        if any(value in sources or value.node in computed for _, value in node.reads()):
            computed[node] = None
    for old in olds:
        if old.node not in computed and old.node not in makers:
            raise InvalidArgumentError(f"the old output {old.name!r} is not computed from inputs")
    first = min(map(by_rank, computed), default=None)
    needed = set() if first is None else set().union(*(needed_from(n, first) for n in makers))
    return [node for node in computed if node not in needed]


def _check_self_contained(region: Sequence[NodeRecord], olds: Sequence[ValueRecord]) -> None:
    inside = set(region)
    for node in region:
        check_removable(node)
        for value in node.outputs:
            if value not in olds and (reader := first_reader(value, inside)):
                raise InvalidArgumentError(
                    f"{value.name!r} would go with the replaced operators, but {reader} reads it; "
                    "list it among the old outputs or the inputs"
                )
