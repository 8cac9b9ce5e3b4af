"""A Sphinx extension for the reference. It lists the dialect's ops, and finds what is missing."""

from __future__ import annotations

import importlib
import inspect
import textwrap

from docutils.nodes import Node
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective

from stagec.ir import ops
from stagec.ir.op import Op


class StageOps(SphinxDirective):
    """Describes each op that a staged module may hold, from its class."""

    def run(self) -> list[Node]:
        named = sorted(ops.CLASSES.items())
        own = [cls for name, cls in named if name not in ops.FUNCTIONS and _is_staged(cls)]
        entries = [_entry(_form(cls), inspect.getdoc(cls)) for cls in own]
        names = ", ".join(f"`{name}`" for name in sorted(ops.FUNCTIONS))
        meaning = f"{inspect.getdoc(ops.Elementwise)}\n\nThe functions are {names}."
        return self.parse_text_to_nodes(
            "".join([_entry("stage.FUNCTION(*operands)", meaning), *entries])
        )


def _is_staged(cls: type[Op]) -> bool:
    """Calls and control flow are written with MLIR's own ops."""
    return not cls.is_internal and not issubclass(cls, ops.Nested)


def _form(cls: type[Op]) -> str:
    _self, _rules, *parameters = inspect.signature(cls.infer).parameters.values()
    operands = ", ".join(str(each.replace(annotation=each.empty)) for each in parameters)
    attributes = ", ".join(cls.field_kinds())
    return f"stage.{cls.mnemonic}({operands})" + (f" {{{attributes}}}" if attributes else "")


def _entry(heading: str, text: str | None) -> str:
    return f".. describe:: {heading}\n\n{textwrap.indent(text or '', '   ')}\n\n"


def check_reference(app: Sphinx, environment: BuildEnvironment) -> None:
    """Warns of each public function or class that the reference lacks."""
    described = environment.domains.python_domain.objects
    names = {name.rpartition(".")[2] for name in described}
    modules = [name for name, entry in described.items() if entry.objtype == "module"]
    for module in map(importlib.import_module, modules):
        for name in set(getattr(module, "__all__", ())) - names:
            if callable(getattr(module, name)):
                logging.getLogger(__name__).warning(f"the reference lacks {module.__name__}.{name}")


def trim_docstring(
    app: Sphinx, kind: str, name: str, value: object, options: object, lines: list[str]
) -> None:
    """Drops what is not for users: a package's guide to its files, and a named tuple's filler."""
    if kind == "module" and name in ("stagec.graph", "stagec.onnx"):
        del lines[lines.index("") :]
    elif lines and lines[0].startswith("Alias for field number"):
        lines.clear()


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-docstring", trim_docstring)
    app.add_directive("stage-ops", StageOps)
    app.connect("env-check-consistency", check_reference)
