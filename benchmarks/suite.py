"""What a suite consists of: cases, the contenders that run them, and the targets."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

STAGEC = "stagec"


class Sample(NamedTuple):
    """How long one run takes, and what it gives: an array of any runtime, or None."""

    seconds: float
    output: object = None


#: One turn of one contender at one case.
Turn: TypeAlias = Callable[[], Sample]


@dataclass(frozen=True)
class Profiled:
    """A turn that can also tell where its time goes, as a table."""

    turn: Turn
    profile: Callable[[], str]

    def __call__(self) -> Sample:
        return self.turn()


class Weights(NamedTuple):
    """What a language model's weights cost: the bytes read for a token, and the perplexity."""

    size: int
    perplexity: float | None = None


@dataclass(frozen=True)
class Described:
    """A turn of a language model, with the weights that it runs on."""

    turn: Turn
    weights: Weights

    def __call__(self) -> Sample:
        return self.turn()


#: Sets a runtime up for the case of a given name. It is called in a worker, so it must pickle.
Contender: TypeAlias = Callable[[str], Turn]


class Cost(NamedTuple):
    """`subject` may take at most `limit` times as long as `baseline`. Both are forms of stagec."""

    subject: str
    limit: float
    baseline: str = STAGEC


@dataclass(frozen=True)
class Case:
    """One piece of work.

    stagec should be `target` times as fast as the best peer; without a target, no peer runs.
    `flops` and `bytes_read` are what a run needs at least. Bytes count only if no cache can hold
    them. A run that makes `tokens` is reported as a rate. The peers in `lacking` have no way to
    do the work.

    A language model reads its `Weights` `weight_reads` times. Reaching `share_target` of the
    machine's limit counts as reaching `target`.
    """

    name: str
    target: float | None = None
    costs: Sequence[Cost] = ()
    flops: int = 0
    bytes_read: int = 0
    tokens: int = 0
    lacking: Sequence[str] = ()
    weight_reads: int = 0
    share_target: float | None = None


@dataclass(frozen=True)
class Suite:
    """Cases, and who runs them.

    The peers in `on_request` run only if asked for. Outputs may differ by `tolerance` times their
    largest magnitude. With a `mean_target`, the cases are also judged by their geometric mean.
    The peak memory of stagec's processes should stay within `memory_limit` bytes.

    A peer that fails is listed in the report. A wrong result or a failure of stagec ends the run,
    except in a survey, which lists those too. A survey is long and runs only when it is named.
    """

    title: str
    cases: Sequence[Case]
    ours: Mapping[str, Contender]
    peers: Mapping[str, Contender] = field(default_factory=dict)
    on_request: Sequence[str] = ()
    rounds: int = 7
    tolerance: float = 1e-4
    mean_target: float | None = None
    memory_limit: int | None = None
    is_survey: bool = False

    def entrants(self, case: Case, peers: Sequence[str]) -> list[str]:
        """Who runs `case`: the forms of stagec that it compares, and then `peers`."""
        compared = [name for cost in case.costs for name in (cost.baseline, cost.subject)]
        if case.target is None:
            return list(dict.fromkeys(compared or self.ours))
        able = [peer for peer in peers if peer not in case.lacking]
        return list(dict.fromkeys([STAGEC, *compared, *able]))
