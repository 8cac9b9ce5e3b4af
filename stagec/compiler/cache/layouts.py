"""How the code for a target lays out weights, and code that packs them so on this machine.

A layout depends on the target's vectors and on its instructions for dot products. The recipes in
the target's schedule say all of that, so they are what is compared, and what is compiled.
"""

from __future__ import annotations

from dataclasses import replace

from stagec.compiler.backend import compile_recipes
from stagec.compiler.driver import schedule_for
from stagec.compiler.schedule.plan import Schedule
from stagec.errors import UnsupportedError
from stagec.ir.graph import Graph, Module
from stagec.runtime.executable import Executable, Stats
from stagec.runtime.target import CpuTarget, Target, host_target


def pack_alike(module: Module, first: Target, second: Target) -> bool:
    """Whether the code for two targets packs equal weights to equal bytes."""
    layouts = [
        (plan.program.stored, [recipe.digest for recipe in _recipes(plan)])
        for plan in (schedule_for(module, first), schedule_for(module, second))
    ]
    return layouts[0] == layouts[1]


def packer_here(module: Module, target: CpuTarget) -> Executable:
    """Only the recipes of the code for `target`, compiled for this CPU."""
    plan, host = schedule_for(module, target), host_target()
    for node in (node for recipe in _recipes(plan) for node in recipe.all_nodes()):
        if instruction := getattr(node.op, "instruction", None):
            raise UnsupportedError(
                f"binding for {target.cpu} multiplies weights with {instruction}, so it cannot be "
                f"done on {host.cpu}; compute this product beforehand, or export on such a CPU",
                node.location,
            )
    host = replace(host, vector_bytes=target.vector_bytes, vector_registers=target.vector_registers)
    code, linkage = compile_recipes(plan, host)
    return Executable(plan.program, linkage, code, Stats(linkage.kernels))


def _recipes(plan: Schedule) -> list[Graph]:
    numbers = plan.recipes
    return [graph for graph, function in plan.functions.items() if function.number in numbers]
