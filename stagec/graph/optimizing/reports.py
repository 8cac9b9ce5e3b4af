"""What a run of the optimizer did."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class TransformReport:
    """The work of one entry of the list, over all iterations."""

    name: str
    runs: int = 0
    #: How many of its runs changed the graph.
    changes: int = 0
    #: The nodes that it added, less those that it removed.
    node_delta: int = 0
    seconds: float = 0.0

    @property
    def changed(self) -> bool:
        return self.changes > 0


@dataclass(frozen=True)
class OptimizeReport:
    """What `optimize` gives. Nodes are counted over the model and each of its bodies, once."""

    transforms: list[TransformReport]
    iterations: int
    #: Whether the last iteration changed nothing. If not, `max_num_iterations` ended the run.
    converged: bool
    changed: bool
    nodes_before: int
    nodes_after: int

    def __str__(self) -> str:
        width = max((len(entry.name) for entry in self.transforms), default=0)
        ending = "a fixed point" if self.converged else "no fixed point"
        lines = [
            f"{entry.name:{width}}  {entry.changes} of {entry.runs} runs changed the graph, "
            f"{entry.node_delta:+} nodes, {1e3 * entry.seconds:.1f} ms"
            for entry in self.transforms
        ]
        counts = f"{self.nodes_before} -> {self.nodes_after} nodes"
        return "\n".join([f"{counts}; {ending} after {self.iterations} iterations", *lines])
