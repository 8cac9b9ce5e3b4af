"""How Sphinx builds the manual. `make docs` runs it."""

from pygments.lexers.special import TextLexer
from sphinx.highlighting import lexers

import stagec

project = "stagec"
release = stagec.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinxarg.ext", "tools.sphinx_reference"]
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
