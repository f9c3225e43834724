"""The triangle at a place, and the pictures of a term."""

import itertools
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from terms import assert_close, case, cases, covering_seeds

import glassfold as gf
from glassfold.drawing.layout import lay_out
from glassfold.drawing.viewer import BORDER, Viewer

RANDOM = np.random.default_rng(0)
SVG = "{http://www.w3.org/2000/svg}"


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter(f"{SVG}text")]


def halving(reverse=False):
    """h ← h/2 + x, so the erosion halves at each step back."""
    cell = gf.graph(lambda h, x: (new := h / 2 + x, new), state=gf.Array(1))
    return (gf.fold(cell, reverse=reverse) >> gf.layer([[1.0, 0.0]])).init(gf.Seq(gf.Array(1)))


@pytest.mark.parametrize("order", [1, -1])
def test_a_scan_is_seen_step_by_step(order):
    x = np.array([[8.0], [0], [1]])[::order]
    at = gf.inspect(halving(reverse=order < 0), x)["cell"]
    assert_close(at.state[0][::order], [8, 4, 3])
    assert_close(at.erosion[0][::order], [0.25, 0.5, 1])
    assert_close(at.relevance[0][::order], [2, 2, 3])
    moved = at.state[0] + np.array([[4.0], [0], [0]])[::order], at.state[1]
    assert at.loss(moved) == 4
    assert "step 2" in repr(at)


def test_a_tree_is_seen_node_by_node():
    fold = gf.tree_fold(gf.identity(), gf.graph(lambda left, right: 2 * left + right))
    net = (fold >> gf.layer([[1.0, 0.0]])).init(gf.Tree(gf.Array(1)))
    inside = gf.inspect(net, gf.tree([[np.ones(1), np.full(1, 3.0)], np.full(1, 5.0)]))
    assert_close(inside["leaf"].erosion, [4, 2, 0, 1, 0])
    assert_close(inside["node"].state, [0, 0, 5, 0, 15])
    assert_close(inside["node"].relevance, [0, 0, 10, 0, 15])


def test_it_shows_the_layer_where_a_gradient_dies():
    net = gf.layer([[1.0, 0]]) >> gf.layer([[1.0, -9]], "relu") >> gf.layer([[3.0, 0]])
    inside = gf.inspect(net, [1.0], loss=gf.squared_error([1.0]))
    assert [inside[i].erosion.item() for i in range(3)] == [0, -3, -1]
    assert inside["net[1].layer[0]"].place == inside[1, 0].place == "net[1].layer[0]"
    with pytest.raises(gf.GlassfoldError, match="from 0 to 2"):
        inside[3]
    with pytest.raises(gf.GlassfoldError, match="Did you mean 'layer'"):
        inside["layers"]


def test_a_tied_box_has_a_state_for_each_call():
    twice = gf.layer([[2.0, 0]])
    at = gf.inspect(gf.graph(lambda x: twice(twice(x))).init(gf.Array(1)), [1.0])["twice"]
    assert_close((at.state, at.erosion), [2, 4, 2, 1])


def check_layout(figure):
    """Every port is fed, and boxes lie apart and inside their frame."""
    box = figure.box
    fed = {wire.target for wire in box.wires}
    assert all((i, p) in fed for i, b in enumerate(box.boxes) for p in range(len(b.inputs)))
    if box.style not in ("weighted", "plain"):
        assert all((BORDER, port) in fed for port in range(len(box.outputs)))
    areas = [(x, y, x + part.width, y + part.height) for (x, y), part in figure.inner]
    assert all(min(a) >= 0 and a[2] <= figure.width and a[3] <= figure.height for a in areas)
    for a, b in itertools.combinations(areas, 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]
    for _, part in figure.inner:
        check_layout(part)


def check_drawing(net):
    for depth, unroll in [(0, None), (9, None), (9, 2)]:
        check_layout(lay_out(Viewer(depth, unroll, lambda *_: None).whole(net)))
    assert texts(gf.draw(net).svg)


@given(cases())
def test_any_term_is_drawn(c):
    check_drawing(c.net)


def test_so_are_terms_that_cover_every_node():
    for seed in covering_seeds():
        check_drawing(case(seed).net)


def test_depth_unrolling_and_relevance():
    net = (gf.fold(gf.lstm(4)) >> gf.dense(1)).init(gf.Seq(gf.Array(3)))
    assert "gates: dense" not in texts(gf.draw(net, depth=1).svg)
    assert {"gates: dense", "Seq(Array(3))", "scan"} <= set(texts(gf.draw(net, depth=2).svg))
    assert "scan" not in str(gf.draw(net, depth=0))
    unrolled = gf.draw(halving(), np.array([[8.0], [0], [-1]]), unroll=2).svg
    assert {"step 0: graph", "step 1: graph", "… 1 more step"} <= set(texts(unrolled))
    assert "relevance +2<" in unrolled and "relevance +1<" in unrolled


def test_names_stay_text_and_values_display_themselves():
    net = gf.named("<script>$x$\x07", gf.dense(2, "relu") >> gf.dense(2)).init(gf.Array(3))
    assert "<script>$x$\\x07" in texts(net._repr_svg_())
    assert "deeplift of output" in gf.explain(net, np.ones(3))._repr_html_()
    html = gf.Dist({"<script>": 0.75, "b": 0.25})._repr_html_()
    assert "&lt;script&gt;" in html and "0.75" in html
