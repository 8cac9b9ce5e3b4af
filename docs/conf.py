"""How Sphinx builds the manual. `make docs` runs it."""

import importlib

from pygments.lexers.special import TextLexer
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.highlighting import lexers
from sphinx.util import logging

import stagec

project = "stagec"
release = stagec.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinxarg.ext"]
myst_heading_anchors = 3
highlight_language = "none"
lexers["mlir"] = TextLexer()  # Pygments has none for it.
default_role = "code"  # Docstrings put code between single backticks, as Markdown does.

autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # The annotations name internal types.
add_module_names = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"stagec {release}"
html_show_copyright = False


def check_reference(app: Sphinx, environment: BuildEnvironment) -> None:
    """Warns of each public function or class that the reference lacks."""
    described = environment.domains.python_domain.objects
    names = {name.rpartition(".")[2] for name in described}
    modules = [name for name, entry in described.items() if entry.objtype == "module"]
    for module in map(importlib.import_module, modules):
        for name in set(getattr(module, "__all__", ())) - names:
            if callable(getattr(module, name)):
                logging.getLogger(__name__).warning(f"the reference lacks {module.__name__}.{name}")


def setup(app: Sphinx) -> None:
    app.connect("env-check-consistency", check_reference)
