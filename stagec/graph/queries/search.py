"""Finding nodes by operator, predicate, name or pattern."""

from __future__ import annotations

import enum
import re

from stagec.errors import InvalidTypeError
from stagec.graph.arguments import check_callable, check_member, check_type
from stagec.graph.errors import InvalidArgumentError
from stagec.graph.opcodes import OpCode
from stagec.graph.queries.base import NodeTest, QueryPart, query
from stagec.graph.queries.matching import occurrences
from stagec.graph.queries.pattern import Match, Pattern
from stagec.graph.views import Node

#: Splits an expression far enough to tell backreferences and lookaround from escaped text.
_TOKEN = re.compile(
    r"""
      \\[0-7]{3}
    | (?P<refused> \\[1-9] | \(\? (?: <?[=!] | P= | \( ) )
    | \\.
    | \[ \^? \]? (?: \\. | [^\]\\] )* \]
    """,
    re.VERBOSE | re.DOTALL,
)


class NameMatch(enum.Enum):
    """How much of a name a regular expression must match."""

    Whole = "whole"
    Anywhere = "anywhere"


class Search(QueryPart):
    """The queries that look for nodes."""

    @query
    def find_nodes(
        self, op_code: OpCode | NodeTest | None = None, predicate: NodeTest | None = None
    ) -> list[Node]:
        """The nodes that run an operator, that a predicate accepts, or both; in name order."""
        if callable(op_code) and predicate is None:
            op_code, predicate = None, op_code
        if not isinstance(op_code, OpCode) and (op_code is not None or predicate is None):
            raise InvalidTypeError(f"an OpCode or a predicate is needed, not {op_code!r:.80}")
        check_callable(predicate, "predicate")
        records = self._index.nodes
        nodes = self._views(n for n in self._index.name_order if op_code in (None, records[n].code))
        return nodes if predicate is None else [node for node in nodes if predicate(node)]

    @query
    def find_nodes_by_name(self, pattern: str, match: NameMatch = NameMatch.Whole) -> list[Node]:
        """The nodes whose names a regular expression matches, in name order."""
        check_member(match, NameMatch, "match")
        expression = _compile(pattern)
        matches = expression.fullmatch if match is NameMatch.Whole else expression.search
        records = self._store.nodes
        return [Node(records[name]) for name in sorted(filter(matches, records))]

    @query
    def find_pattern(self, pattern: Pattern) -> list[Match]:
        """Occurrences that share no node, in the `nodes()` order of their first required nodes."""
        if not isinstance(pattern, Pattern):
            raise InvalidTypeError(f"a Pattern is needed, not {pattern!r:.80}")
        records = self._index.nodes
        positions, names = range(len(pattern._nodes)), dict(pattern._names)
        return [
            Match([Node(records[placed[p]]) if p in placed else None for p in positions], names)
            for placed in occurrences(self._index, pattern)
        ]


def _compile(pattern: str) -> re.Pattern[str]:
    check_type(pattern, str, "pattern")
    try:
        expression = re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise InvalidArgumentError(f"the pattern {pattern!r:.80} is malformed: {error}") from None
    for token in _TOKEN.finditer(pattern):
        if token["refused"]:
            raise InvalidArgumentError(
                f"the pattern {pattern!r:.80} has a backreference or a lookaround at position "
                f"{token.start()}, and neither is supported"
            )
    return expression
