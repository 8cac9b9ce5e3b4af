"""Pictures of graphs: what they show, their layout, their formats and their text."""

import json
import random
import re
import shutil
from html.parser import HTMLParser
from itertools import combinations, pairwise
from xml.etree import ElementTree

import pytest

from examples import gpt2_model
from stagec import StagecError, TensorType
from stagec import functional as F
from stagec.cli import main
from stagec.compilation import as_subgraph
from stagec.graph import InvalidArgumentError, ModelGraph, UnsupportedError, trace
from stagec.graph.pictures.layout import lay_out
from stagec.graph.pictures.rows import Net, Size
from stagec.graph.pictures.sheets import TIMES
from tests.graph.editing import VECTOR, state

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")

#: Each name, with the text that a picture shows for it.
NAMES = {
    **{name: name for name in ("a\"b'", "end\\", "\\N\\l", "&lt;&", "${data}", "{a|b}", "層 é")},
    **{name: name for name in ("</script><script>x()", "<!--<script>", "]]></text><img>")},
    "a\0\n\x1b\u2028\u202e\uffff": r"a\x00\n\x1b\u2028\u202e\uffff",
    "lone\ud800": r"lone\ud800",
}


class Page(HTMLParser):
    def __init__(self, graph, folder):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        graph.visualize(folder / "graph.html")
        self.source = (folder / "graph.html").read_text(encoding="utf-8")
        self.feed(self.source)
        self.sheets = json.loads(next(text for text in self.texts if text.startswith('[{"title"')))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, text):
        self.texts.append(text)

    def titles(self, sheet=0):
        return [box["title"].replace(TIMES, "x") for box in self.sheets[sheet]["boxes"]]

    def headings(self):
        return [sheet["title"].replace(TIMES, "x") for sheet in self.sheets]

    def edges(self, sheet=0):
        titles, wires = self.titles(sheet), self.sheets[sheet]["wires"]
        return {(titles[source], titles[end]) for source, *readers in wires for end in readers}


def texts_of(svg):
    return {element.text for element in ElementTree.fromstring(svg).iter()}


def block(x):
    return F.tanh(x * F.constant_external("w", VECTOR, True))


def stack(count, between=lambda x, y: y):
    def model(x):
        for layer in range(count):
            x = between(x, as_subgraph(block, prefix=f"L{layer}.")(x))
        return x

    return trace(model, VECTOR, name="model")


def named(name):
    graph = stack(1, lambda x, y: F.relu(y))
    graph.rename_input("x", name)
    graph.rename_output("output_0", name + "o")
    graph.rename_node(graph.nodes()[-1], name + "n")
    return graph


def test_gpt2_has_one_box_for_its_twelve_blocks(tmp_path):
    graph = gpt2_model.stage(gpt2_model.Config()).graph
    page = Page(graph, tmp_path)
    assert page.headings() == ["GPT2", "Block x12"]
    assert page.titles().count("Input x12") == 2
    assert {("Add", "Block x12"), ("Block x12", "Block x12"), ("Block x12", "Slice")} < page.edges()
    assert ("BufferStore", "BufferLoad") in page.edges(1)
    assert "float32[count, 768]" in page.texts
    (box,) = [box for box in page.sheets[0]["boxes"] if box["opens"] == [1]]
    facts = [text for _, text, _ in box["members"][11][1]]
    assert {"prefix = h.11.", "h.11.mlp.c_fc.weight  float32[768, 3072]"} < set(facts)
    assert re.search(r"gpt2_model\.py:\d+$", facts[-1])
    shown = [name for box in page.sheets[0]["boxes"] for name, _ in box["members"]]
    assert sorted(shown) == sorted([node.name for node in graph.nodes()] + graph.output_names())


def test_calls_apart_share_a_box_and_so_do_the_nodes_between_them(tmp_path):
    page = Page(stack(5, lambda x, y: F.relu(x + y)), tmp_path)
    assert page.titles() == ["x", "block x5", "Add x5", "Relu x5", "output_0"]
    assert {("Relu x5", "block x5"), ("Relu x5", "Add x5")} < page.edges()


def test_like_readers_of_one_call_keep_their_own_boxes(tmp_path):
    page = Page(stack(1, lambda x, y: F.concat([F.relu(y) for _ in range(2)])), tmp_path)
    assert page.titles() == ["x", "block x1", "Relu", "Relu", "Concat", "output_0"]


def test_nested_bodies_branches_and_loops_are_each_drawn_once(tmp_path):
    inner = as_subgraph(block)

    @as_subgraph(name="outer")
    def outer(x):
        return inner(inner(x))

    def model(x):
        x = F.cond(x[0] < 0, inner, F.negative, outer(outer(outer(x))))
        return F.while_loop(lambda x: x[0] < 9, lambda x: x + 1, x)

    page = Page(trace(model, VECTOR), tmp_path)
    headings = page.headings()
    assert headings[1:] == [
        "outer x3",
        "if_true",
        "if_false",
        "while_test",
        "while_step",
        "block x7",
    ]
    assert "block x2" in page.titles(headings.index("outer x3"))
    opened = dict(zip(page.titles(), page.sheets[0]["boxes"], strict=True))
    assert [len(opened[title]["opens"]) for title in ("outer x3", "Cond", "While")] == [1, 2, 2]


def test_a_picture_shows_edits_and_changes_nothing(tmp_path):
    graph = stack(3)
    body = graph.nodes()[1].body
    body.bypass_node(body.nodes()[-1])
    before = state(graph)
    assert Page(graph, tmp_path).titles(1) == Page(body, tmp_path).titles()
    assert Page(body, tmp_path).titles() == ["input_0", "Mul", "output_0"]
    assert state(graph) == before


def test_the_box_of_a_reduction_says_which_one_it_is():
    graph = trace(lambda x: (F.sum(x), F.prod(x)), VECTOR)
    assert {"reducer=sum axes=[0]", "reducer=prod axes=[0]"} < texts_of(graph._repr_svg_())


def test_an_empty_graph_is_drawn(tmp_path):
    assert Page(ModelGraph(), tmp_path).titles() == []
    assert "0 operators" in texts_of(ModelGraph()._repr_svg_())


@pytest.mark.sweep
def test_a_deep_graph_is_drawn_but_spared_a_notebook(tmp_path):
    def model(x):
        for _ in range(4100):
            x = F.relu(x)
        return x

    graph = trace(model, VECTOR)
    tops = [box["bounds"][1] for box in Page(graph, tmp_path).sheets[0]["boxes"]]
    assert len(tops) == 4102 and tops == sorted(set(tops))
    assert "4,100 operators; too large" in graph._repr_svg_()


def test_the_page_and_the_notebook_need_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    page, svg = Page(stack(2), tmp_path), stack(2)._repr_svg_()
    assert not {"src", "href"} & page.attributes
    assert not re.search(r"https?:|url\(|@import", page.source)
    assert {f"block {TIMES}2", "Tanh", "float32[4]"} < texts_of(svg)
    assert "<script" not in svg and "style" not in svg


@pytest.mark.parametrize(("name", "shown"), NAMES.items(), ids=range(len(NAMES)))
def test_names_stay_text(name, shown, tmp_path):
    graph, labels = named(name), {shown, shown + "o", shown + "n"}
    page = Page(graph, tmp_path)
    assert page.tags == Page(named("plain"), tmp_path).tags
    assert labels < set(page.texts) and labels < texts_of(graph._repr_svg_())
    assert page.sheets[0]["boxes"][0]["members"][0][0] == shown
    if shutil.which("dot"):
        graph.visualize(tmp_path / "graph.svg")
        assert labels < texts_of((tmp_path / "graph.svg").read_bytes())


def test_the_names_of_graphs_weights_and_dims_stay_text(tmp_path):
    def drawn(name):
        body = as_subgraph(lambda x: x * F.constant_external(name, VECTOR, True), name=name)
        return Page(trace(body, TensorType("float32", [name, 4]), name=name), tmp_path)

    assert drawn("</title></script><b>").tags == drawn("plain").tags


def test_a_long_name_is_shortened_except_in_the_details(tmp_path):
    name = "&" * 100_000
    graph = named(name)
    page = Page(graph, tmp_path)
    assert page.sheets[0]["width"] < 1000
    assert page.sheets[0]["boxes"][0]["members"][0][0] == name
    graph.visualize(tmp_path / "graph.dot")
    assert max(map(len, (tmp_path / "graph.dot").read_bytes().split(b'"'))) < 16_000


@pytest.mark.parametrize("file", ["graph.dot", "graph.GV"])
def test_dot_has_a_cluster_for_each_body(file, tmp_path):
    stack(12).visualize(str(tmp_path / file))
    source = (tmp_path / file).read_text(encoding="utf-8")
    assert source.startswith("digraph") and source.count("subgraph cluster") == 2
    assert source.count('label="Tanh') == 1 and f'label="block {TIMES}12' in source
    assert 'n0_0 -> n0_1 [label="float32[4]"]' in source


@needs_graphviz
@pytest.mark.parametrize(("suffix", "magic"), [("png", b"\x89PNG"), ("pdf", b"%PDF")])
def test_graphviz_draws_pictures(suffix, magic, tmp_path):
    stack(2).visualize(tmp_path / f"graph.{suffix}")
    assert (tmp_path / f"graph.{suffix}").read_bytes().startswith(magic)


def test_a_missing_or_failing_graphviz_leaves_the_old_file(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    file, program = tmp_path / "graph.png", tmp_path / "dot"
    file.write_text("old")
    with pytest.raises(UnsupportedError, match="needs Graphviz"):
        stack(1).visualize(file)
    program.write_text("#!/bin/sh\necho half; echo no such format >&2; exit 1")
    program.chmod(0o755)
    with pytest.raises(UnsupportedError, match="no such format"):
        stack(1).visualize(file)
    assert file.read_text() == "old"


def test_bad_paths_are_refused(tmp_path):
    graph = stack(1)
    for file in ("graph.txt", "graph"):
        with pytest.raises(InvalidArgumentError, match=r"names no format.*\.html"):
            graph.visualize(tmp_path / file)
    (tmp_path / "folder.html").mkdir()
    for file in ("absent/graph.html", "folder.html", "a\0.dot"):
        with pytest.raises(StagecError, match="cannot be written"):
            graph.visualize(tmp_path / file)
    with pytest.raises(TypeError, match="a path is"):
        graph.visualize(3)
    assert [path.name for path in tmp_path.iterdir()] == ["folder.html"]


def test_the_command_draws_modules_and_artifacts(tmp_path, capsys):
    staged, module, artifact = stack(3).staged(), tmp_path / "a.mlir", tmp_path / "b.stagec"
    module.write_text(str(staged))
    staged.compile().export(artifact)
    assert main(["visualize", str(module)]) == 0
    assert main(["visualize", str(artifact), "-o", str(tmp_path / "b.dot")]) == 0
    for file in ("a.html", "b.dot"):
        assert f"block {TIMES}3" in (tmp_path / file).read_text(encoding="utf-8")
    assert main(["visualize", str(module.rename(tmp_path / "a.html"))]) == 1
    assert "would replace" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(40))
def test_no_box_meets_another_or_a_wire(seed):
    rng = random.Random(seed)
    count = rng.randint(1, 25)
    sizes = [Size(rng.randint(60, 200), rng.randint(26, 80)) for _ in range(count)]
    nets = []
    for source in [*range(count)] * 2:
        choices = range(0 if seed % 2 else source + 1, count)  # Odd seeds have cycles.
        nets.append(Net(source, rng.sample(choices, min(rng.randint(0, 2), len(choices))), 30))
    layout = lay_out(sizes, nets)
    boxes = [(x, y, x + w, y + h) for (x, y), (w, h) in zip(layout.corners, sizes, strict=True)]

    def overlap(a, b):
        return max(a[0] - b[2], b[0] - a[2], a[1] - b[3], b[1] - a[3]) < -1e-6

    assert not any(overlap(a, b) for a, b in combinations(boxes, 2))
    for net, route in zip(nets, layout.routes, strict=True):
        for (x, y), reader in zip(route.tips, net.readers, strict=True):
            assert boxes[reader][0] < x < boxes[reader][2] and y == pytest.approx(boxes[reader][1])
        for a, b in (step for line in route.forward + route.backward for step in pairwise(line)):
            span = min(a.x, b.x), min(a.y, b.y), max(a.x, b.x), max(a.y, b.y)
            assert not any(overlap(span, box) for box in boxes)


def test_a_shuffled_tree_has_no_crossing():
    rng = random.Random(0)
    boxes = rng.sample(range(60), 60)
    edges = [(boxes[rng.randrange(at)], boxes[at]) for at in range(1, 60)]
    nets = [Net(box, [b for a, b in edges if a == box], 0) for box in range(60)]
    routes = lay_out([Size(60, 26)] * 60, nets).routes
    steps = [step for route in routes for line in route.forward for step in pairwise(line)]
    bends = [(a, b) for a, b in steps if a.x != b.x]
    assert len(bends) > 20
    for (a, b), (c, d) in combinations(bends, 2):
        assert a.y != c.y or (a.x - c.x) * (b.x - d.x) >= 0


def test_only_the_longest_wires_are_cut_where_there_are_too_many():
    nets = [Net(box, sorted({box + 1, 400}), 0) for box in range(400)]
    routes = lay_out([Size(60, 26)] * 401, nets).routes
    assert routes[0].breaks and not routes[350].breaks
    assert [len(route.tips) for route in routes] == [len(net.readers) for net in nets]
