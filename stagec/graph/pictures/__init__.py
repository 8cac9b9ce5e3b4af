"""Pictures of a graph: a page for the browser, an SVG for notebooks, and Graphviz's formats.

`sheets` decides what a picture shows. `rows` and `layout` place its boxes and wires, and `svg`
draws them. `formats` writes the files, with the script and the style of the page from `web/`.
"""
