"""The page that `visualize` writes, opened from disk and used in headless Chromium."""

import os
import shutil
from itertools import combinations

import pytest

from stagec import TensorType
from stagec import functional as F
from stagec.compilation import as_subgraph
from stagec.graph import ModelGraph, trace
from stagec.graph.pictures.sheets import TIMES
from tests.graph.editing import VECTOR
from tests.graph.test_pictures import NAMES, block, named, stack

pytestmark = pytest.mark.browser

WINDOW = {"width": 1100, "height": 700}
BLOCKS = f"block {TIMES}3"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright  # The quick tests collect this file without it.

    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert program, "these tests need `chromium` on the PATH, or its path in $CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])


@pytest.fixture
def show(browser, tmp_path):
    """Opens the page of a graph. The test fails if the page logs anything, or loads anything."""
    context = browser.new_context(viewport=WINDOW, offline=True, has_touch=True)
    context.set_default_timeout(20_000)
    file, complaints, requests = tmp_path / "graph.html", [], set()

    def show(graph):
        graph.visualize(file)
        page = context.new_page()
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.on("request", lambda request: requests.add(request.url))
        page.goto(file.as_uri())
        return page

    yield show
    context.close()
    assert complaints == []
    assert requests == {file.as_uri()}


@pytest.fixture
def page(show):
    return show(stack(3, lambda x, y: F.relu(y)))


def box(page, title):
    return page.locator(".box:visible").filter(has=page.get_by_text(title, exact=True))


def place(locator):
    """The x, y, width and height of an element on the screen."""
    found = locator.bounding_box()
    return found["x"], found["y"], found["width"], found["height"]


def center(locator):
    x, y, width, height = place(locator)
    return x + width / 2, y + height / 2


def is_in_view(page, locator):
    (x, y, width, height), (left, top, room, depth) = place(locator), place(page.locator("#canvas"))
    return left <= x and x + width <= left + room and top <= y and y + height <= top + depth


def frames(page):
    """The title of each frame that is shown."""
    return page.locator(".sheet:visible .header tspan:first-child").all_text_contents()


def details(page):
    return page.locator("#details").inner_text()


def click_background(page):
    page.locator("#canvas").click(position={"x": 3, "y": 3})


def test_the_graph_is_drawn_in_view_with_its_bodies_folded(page):
    assert page.title() == "model" and frames(page) == ["model"]
    titles = ["x", BLOCKS, f"Relu {TIMES}3", "output_0"]
    assert page.locator(".box:visible").count() == len(titles)
    assert all(is_in_view(page, box(page, title)) for title in titles)
    heights = [center(box(page, title))[1] for title in titles]
    assert heights == sorted(set(heights))
    assert page.locator("#details").is_hidden()


def test_an_empty_graph_is_drawn(show):
    page = show(ModelGraph())
    page.get_by_role("button", name="Fit").click()
    assert frames(page) == ["graph"] and is_in_view(page, page.locator(".sheet"))
    assert page.get_by_role("button", name="Open all").is_hidden()


def test_a_click_shows_the_details_of_a_node_and_they_lead_to_its_neighbors(show):
    page = show(trace(lambda x: F.softmax(F.exp(x), axis=0), VECTOR))
    box(page, "Softmax").click()
    for fact in ("Softmax_1", "axis = 0", f"Softmax_1:0  {VECTOR}", "test_page_in_browser.py:"):
        assert fact in details(page)
    assert page.locator(".wire.selected").count() == 2

    page.locator("#details").get_by_role("button", name="Exp_0:0").click()
    assert page.locator("#details h2").inner_text() == "Exp"
    assert page.locator(".box.selected").text_content().startswith("Exp")

    click_background(page)
    assert page.locator("#details").is_hidden() and page.locator(".selected").count() == 0


def test_a_stack_lists_each_call_with_its_own_weights(page):
    box(page, BLOCKS).click()
    assert page.locator("#details summary").all_inner_texts() == ["Call_0", "Call_2", "Call_4"]
    assert "L0.w" in details(page) and "L2.w" not in details(page)
    page.locator("#details summary").last.click()
    assert "L2.w" in details(page)


def test_the_details_do_not_cover_the_box_that_was_clicked(page):
    x, _ = center(box(page, "output_0"))
    drag(page, (10, 100), WINDOW["width"] - 100 - x, 0)
    box(page, "output_0").click()
    assert "output_0" in details(page) and is_in_view(page, box(page, "output_0"))


def test_a_body_opens_beside_its_call_and_folds_again(page):
    heading = page.locator(".sheet.open .header")
    for fold in (heading, box(page, BLOCKS).locator(".toggle")):
        box(page, BLOCKS).click()
        assert frames(page) == ["model", BLOCKS]
        assert is_in_view(page, box(page, "Tanh")) and is_in_view(page, box(page, BLOCKS))
        model, body = (place(sheet) for sheet in page.locator(".sheet").all())
        assert model[0] + model[2] < body[0]
        fold.click()
        assert frames(page) == ["model"]


def test_folding_a_body_ends_the_selection_inside_it(page):
    box(page, BLOCKS).click()
    box(page, "Tanh").click()
    assert "Tanh_1" in details(page)
    page.locator(".sheet.open .header").click()
    assert page.locator("#details").is_hidden()


def nested():
    inner = as_subgraph(block)
    outer = as_subgraph(lambda x: inner(F.exp(x)), name="outer")
    return trace(
        lambda x, flag: F.cond(flag, lambda: outer(x), lambda: -x),
        VECTOR,
        TensorType("bool", []),
        name="model",
    )


def test_all_bodies_open_and_close_at_once_and_none_covers_another(show):
    page = show(nested())
    page.get_by_role("button", name="Open all").click()
    page.get_by_role("button", name="Fit").click()
    sheets = page.locator(".sheet:visible").all()
    assert len(sheets) == 5 and all(is_in_view(page, sheet) for sheet in sheets)
    for (x, y, width, height), other in combinations(map(place, sheets), 2):
        is_beside = x + width <= other[0] or other[0] + other[2] <= x
        assert is_beside or y + height <= other[1] or other[1] + other[3] <= y
    page.get_by_role("button", name="Close all").click()
    assert frames(page) == ["model"]


def test_a_search_opens_the_bodies_that_hold_a_match(show):
    page = show(nested())
    page.keyboard.type("/TANH")
    assert page.locator("#search").input_value() == "TANH"
    assert page.locator("#found").inner_text().startswith("1 found")
    page.keyboard.press("Enter")
    assert len(frames(page)) == 4 and is_in_view(page, box(page, "Tanh"))
    assert page.locator("#details h2").inner_text() == "Tanh"

    page.locator("#search").fill("no such thing")
    page.keyboard.press("Enter")
    assert page.locator("#found").inner_text() == "No match"
    assert page.locator(".match").count() == 0


def test_enter_steps_through_the_matches_both_ways(show):
    page = show(trace(lambda x: F.exp(F.exp(F.exp(x))), VECTOR))
    page.locator("#search").fill("exp_")
    assert page.locator(".box.match").count() == 3
    for key, number in [("Shift+Enter", 2), ("Enter", 0), ("Enter", 1), ("Shift+Enter", 0)]:
        page.keyboard.press(key)
        assert page.locator("#found").inner_text() == f"{number + 1} of 3"
        assert page.locator("#details summary").inner_text() == f"Exp_{number}"


def test_a_search_for_a_weight_unfolds_the_call_that_reads_it(page):
    page.locator("#search").fill("L2.w")
    page.keyboard.press("Enter")
    assert page.locator("#details details[open] summary").all_inner_texts() == ["Call_4"]


def drag(page, start, dx, dy):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(start[0] + dx, start[1] + dy, steps=3)
    page.mouse.up()


def scroll(page, dx, dy):
    """Turns the wheel, and waits until the page has moved."""
    before = page.locator("#world").get_attribute("transform")
    page.mouse.wheel(dx, dy)
    page.wait_for_function("old => world.getAttribute('transform') !== old", arg=before)


def test_dragging_and_scrolling_move_the_picture_and_select_nothing(page):
    x, y = center(box(page, "x"))
    drag(page, (x, y), 60, 30)
    assert center(box(page, "x")) == pytest.approx((x + 60, y + 30), abs=1)
    assert page.locator("#details").is_hidden()
    scroll(page, 10, 50)
    assert center(box(page, "x")) == pytest.approx((x + 50, y - 20), abs=1)


def test_the_wheel_zooms_about_the_pointer_and_fit_goes_back(page):
    first, middle = place(box(page, "x")), center(box(page, "x"))
    page.mouse.move(*middle)
    page.keyboard.down("Control")
    scroll(page, 0, -100)
    page.keyboard.up("Control")
    assert place(box(page, "x"))[2] > 1.2 * first[2]
    assert center(box(page, "x")) == pytest.approx(middle, abs=1)
    page.get_by_role("button", name="Fit").click()
    assert place(box(page, "x")) == pytest.approx(first, abs=1)


def test_two_fingers_zoom(page):
    width, touch = place(box(page, "x"))[2], page.context.new_cdp_session(page)
    for kind, places in [("touchStart", [100, 200]), ("touchMove", [100, 300]), ("touchEnd", [])]:
        points = [{"x": x, "y": 300, "id": finger} for finger, x in enumerate(places)]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    assert place(box(page, "x"))[2] == pytest.approx(2 * width, rel=0.05)


@pytest.mark.parametrize(("key", "button", "factor"), [("+", "in", 1.3), ("-", "out", 1 / 1.3)])
def test_keys_and_buttons_zoom(page, key, button, factor):
    width = place(box(page, "x"))[2]
    page.keyboard.press(key)
    page.get_by_role("button", name=f"Zoom {button}").click()
    assert place(box(page, "x"))[2] == pytest.approx(width * factor**2, rel=0.05)


def test_the_arrow_keys_move_the_picture(page):
    moves = {"Up": (0, 80), "Left": (80, 0), "Down": (0, -80), "Right": (-80, 0)}
    for key, (dx, dy) in moves.items():
        x, y = center(box(page, "x"))
        page.keyboard.press(f"Arrow{key}")
        assert center(box(page, "x")) == pytest.approx((x + dx, y + dy), abs=1)


def test_the_keyboard_alone_leads_into_the_search_and_out_again(page):
    before = place(box(page, "x"))
    page.keyboard.type("/-+")
    page.keyboard.press("ArrowLeft")
    assert place(box(page, "x")) == before

    page.locator("#search").fill("relu")
    page.keyboard.press("Enter")
    page.keyboard.press("Escape")
    x, y = center(box(page, "x"))
    page.keyboard.press("ArrowUp")
    assert center(box(page, "x")) == pytest.approx((x, y + 80), abs=1)
    assert page.locator("#details").is_visible()
    page.keyboard.press("Escape")
    assert page.locator("#details").is_hidden()


def test_names_with_markup_stay_text(show):
    for name, shown in NAMES.items():
        page = show(named(name))
        box(page, shown).click()
        assert page.locator("#details h2").text_content() == shown
        assert f"{shown}  {VECTOR}" in page.locator("#details dd").all_text_contents()
        page.locator("#search").fill(shown + "n")
        page.keyboard.press("Enter")
        assert page.locator("#details summary").text_content() == shown + "n"
        assert page.locator("script").count() == 2 and page.locator("img").count() == 0
        page.close()


def test_the_names_of_graphs_and_bodies_stay_text(show):
    name = "</title><img>&amp;"
    page = show(trace(as_subgraph(F.tanh, name=f"{name} body"), VECTOR, name=name))
    page.get_by_role("button", name="Open all").click()
    assert page.title() == page.locator("h1").inner_text() == name
    assert frames(page) == [name, f"{name} body {TIMES}1"]
    assert page.locator("img").count() == 0
