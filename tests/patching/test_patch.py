"""`gf.patch`, against a hook in the reference interpreter."""

import jax
import numpy as np
import onnxruntime
import pytest
import reference
from hypothesis import given
from terms import assert_close, case, cases, covering_seeds, few, numbers

import glassfold as gf
from glassfold.attribution.blocks import blocks
from glassfold.attribution.places import Places
from glassfold.attribution.stagewise import recorded
from glassfold.attribution.visits import visits
from glassfold.core.primitives.families import Rows
from glassfold.core.types import atoms
from glassfold.errors import GlassfoldError
from glassfold.patching.parts import Parts

STEPS = gf.Seq(gf.Array(2))
XS = np.arange(8.0).reshape(4, 2)


def hooked(net, path, change, x):
    """Run the reference interpreter, and pass the output of the part at `path` through a hook."""
    plain, stack = reference.run, []

    def run(node, x):
        here = ()
        if stack:
            parent, above = stack[-1]
            here = (*above, next((k for k, p in parent.parts.items() if p is node), "frozen"))
        stack.append((node, here))
        y = plain(node, x)
        stack.pop()
        return change(node.cod, y) if here == path else y

    with pytest.MonkeyPatch.context() as patcher:
        patcher.setattr(reference, "run", run)
        return run(net, x)


def on_arrays(function):
    def change(type_, value):
        match type_:
            case gf.Array():
                return function(np.asarray(value))
            case gf.Seq():
                return [change(type_.item, item) for item in value]
            case gf.Tree():
                return gf.TreeValue(change(gf.Seq(type_.item), value.values), value.children)
        return tuple(map(change, type_, value))

    return change


def some_places(c, count, without=("Token",)):
    """Random calls of parts whose outputs are numbers."""
    calls = [
        visit
        for visit in visits(c.net)
        if any(atoms(visit.node.cod))
        and not any(word in str(visit.around(visit.node.cod)) for word in without)
    ]
    return [calls[i] for i in c.maker.random.permutation(len(calls))[:count]]


def check_against_hooks(c):
    for visit in some_places(c, 4):
        values = [(0.25, lambda a: 0 * a + 0.25)]
        if not isinstance(visit.node.cod, tuple) and "(" * 2 not in str(visit.node.cod):
            values.append((lambda a: 0.5 * a + 0.1,) * 2)
        for value, function in values:
            patched = gf.patch(c.net, {visit.path: value})
            assert (patched.dom, patched.cod) == (c.net.dom, c.net.cod)
            with np.errstate(all="ignore"):
                expected = hooked(c.net, visit.path, on_arrays(function), c.x)
                assert_close(reference.run(patched, c.x), expected)


def check_against_inspect(c):
    """Values that `gf.inspect` reads in a network with other weights are replayed by a hook."""
    c.net = net = c.net >> c.maker.shaken(c.maker.to_vector(1, 0).init(c.net.cod, dtype="float64"))
    donor = jax.tree.map(lambda weight: 0.7 * np.asarray(weight), net)
    inside = gf.inspect(donor, c.x)
    for visit in some_places(c, 6, without=("Token", "Tree")):
        seen, values = inside[visit.path], []
        if len(numbers(seen.state)):
            hooked(donor, visit.path, lambda _, y, values=values: values.append(y) or y, c.x)
            expected = hooked(net, visit.path, lambda *_, values=values: values.pop(0), c.x)
            assert_close(reference.run(gf.patch(net, {visit.path: seen}), c.x), expected, 1e-8)


@given(cases())
def test_a_number_or_a_function_anywhere_acts_as_a_hook_does(c):
    check_against_hooks(c)


@few
@given(cases())
def test_a_value_for_each_step_acts_as_a_hook_does(c):
    check_against_inspect(c)


def test_hooks_agree_on_terms_that_cover_every_node():
    for seed in covering_seeds():
        check_against_hooks(case(seed))


@pytest.mark.parametrize(
    "at", ["0", "2", "-1", "-3", "1:3", ":2", "2:", "-2:", ":-1", "1:-1", "-3:-1", "3:1", "7"]
)
@pytest.mark.parametrize("inner", ["", ".each"])
def test_positions_are_counted_as_in_python(at, inner):
    net = gf.map(gf.graph(lambda x: 2 * x)).init(STEPS)
    chosen = np.zeros(9 if at == "7" else 4, bool)
    chosen[eval(f"np.s_[{at}]")] = True
    for value, new in [([5, 6], np.array([5, 6])), (lambda x: x + 1, 2 * XS + 1)]:
        patched = gf.patch(net, {f"net{inner}@{at}": value})
        assert_close(reference.run(patched, XS), np.where(chosen[:4, None], new, 2 * XS))


def test_each_sequence_of_a_padded_batch_has_its_own_last_position():
    net = gf.patch(gf.map(gf.identity()).init(STEPS), {"each.neuron_1@-1": 9})
    short, long = net.batch([XS[:2], XS])
    assert short.tolist() == [[0, 1], [2, 9]]
    assert long.tolist() == [[0, 1], [2, 3], [4, 5], [6, 9]]


def test_steps_past_the_given_values_stay_as_they_were():
    net, new = gf.map(gf.identity()).init(STEPS), [[9, 8], [7, 6]]
    assert gf.patch(net, {"each": new})(XS).tolist() == [*new, [4, 5], [6, 7]]
    assert gf.patch(net, {"each": new})(XS[:1]).tolist() == new[:1]
    assert gf.patch(net, {"each@1:3": new})(XS).tolist() == [[0, 1], *new, [6, 7]]
    assert gf.patch(net, {"each@-2:": new})(XS).tolist() == [[0, 1], [2, 3], *new]


def test_nested_sequences_take_values_of_unequal_lengths():
    net = gf.map(gf.map(gf.identity())).init(gf.Seq(gf.Seq(gf.Array())))
    patched = gf.patch(net, {0: [[7.0], [8.0, 9.0]]})
    assert_close(reference.run(patched, np.ones((3, 2))), [7, 1, 8, 9, 1, 1])


def test_a_patch_inside_a_loop_is_felt_by_the_later_steps():
    add = gf.named("total", gf.graph(lambda total, x: total + x))
    cell = gf.graph(lambda total, x: (new := add(total, x), new), state=gf.Array())
    sums = gf.map_accum(cell).init(gf.Seq(gf.Array()))
    assert gf.patch(sums, {"total@1": 10})([1.0, 2.0, 3.0]).tolist() == [1, 10, 13]
    backward = gf.map_accum(cell, reverse=True).init(gf.Seq(gf.Array()))
    assert gf.patch(backward, {"total@-1": 10})([1.0, 2.0, 3.0]).tolist() == [13, 12, 10]
    double = gf.named("twice", gf.graph(lambda x: 2 * x))
    powers = gf.unfold(gf.graph(lambda x: (double(x), x)), 4).init(gf.Array())
    assert gf.patch(powers, {"twice@1": 5})(1.0).tolist() == [1, 2, 5, 10]
    assert gf.patch(powers, {"twice@-2": 5})(1.0).tolist() == [1, 2, 4, 5]


def test_a_position_reaches_into_a_fold_over_each_tree_of_a_sequence():
    join = gf.named("join", gf.graph(lambda left, right: left + right))
    net = gf.map(gf.tree_fold(gf.identity(), join)).init(gf.Seq(gf.Tree(gf.Array())))
    trees = [gf.tree([1.0, [2.0, 3.0]])] * 2
    assert gf.patch(net, {"join@1": lambda x: 2 * x})(trees).tolist() == [6, 22]


def test_a_shared_part_stays_shared_unless_its_calls_get_different_values():
    shared = gf.layer([[2.0, 0.0]])
    net = gf.graph(lambda x: gf.concat(shared(x), shared(x + 1))).init(gf.Array(1))
    alike = gf.patch(net, {"shared": lambda y: y + 1})
    assert (alike([1.0]).tolist(), alike.weight_count) == ([3, 5], net.weight_count)
    assert gf.patch(net, {"shared": (None, 7)})([1.0]).tolist() == [2, 7]


def test_tokens_can_be_fixed():
    net = (gf.named("read", gf.identity()) >> gf.map(gf.one_hot())).init(gf.Seq(gf.Token(3)))
    assert gf.patch(net, {"read": [2, 0]})([1]).argmax(1).tolist() == [2, 0]
    assert gf.patch(net, {"read": 2})([1, 0]).argmax(1).tolist() == [2, 2]
    with pytest.raises(GlassfoldError, match="whole numbers from 0 to 2"):
        gf.patch(net, {"read": [3]})
    with pytest.raises(GlassfoldError, match="patch their embedding"):
        gf.patch(net, {"read@1": 2})


def test_many_neurons_cost_one_layer_and_a_later_patch_wins():
    net = (gf.dense(50) >> gf.identity()).init(gf.Array(2))
    one, many = (gf.patch(net, {f"neuron_{i}": i for i in range(n)}) for n in (1, 40))
    assert len([*visits(one)]) == len([*visits(many)])
    assert_close(many([1.0, 2.0]), [*range(40), *net([1.0, 2.0])[40:]])
    assert gf.patch(net, {0: 1, "neuron_0": 5})([1.0, 2.0])[:2].tolist() == [5, 1]


def test_a_patched_network_is_saved_exported_explained_and_proved(tmp_path):
    net = (gf.fold(gf.gru(3)) >> gf.dense(1)).init(STEPS)
    x = (XS / 8).astype(np.float32)
    patched = gf.patch(net, {"cell@-1": lambda h, y: (h / 2, y), "cell": ([[0.5, 0, 0]], None)})
    y = patched(x)
    assert abs(y - net(x)) > 1e-3
    gf.save(patched, tmp_path / "net.gf")
    assert gf.load(tmp_path / "net.gf") == patched
    gf.to_onnx(patched, tmp_path / "net.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    given = dict(
        zip([i.name for i in session.get_inputs()], [x[None], np.array([4])], strict=False)
    )
    assert_close(session.run(None, given)[0], y, 1e-5)
    assert_close(gf.explain(patched, x).scores.sum(), y - patched(0 * x), 1e-5)
    claim = gf.in_range(y - 0.1, y + 0.1)
    assert gf.verify(patched, gf.around([x], 1e-3), claim).verdicts == ["proved"]
    assert len(jax.tree.leaves(patched)) == len(jax.tree.leaves(net))


@pytest.fixture(scope="module", params=[True, False])
def encoder(request):
    layers = gf.transformer(2, heads=2, hidden=5, dropout=0.1, norm_first=request.param)
    return (layers >> gf.reduce("mean") >> gf.dense(1)).init(gf.Seq(gf.Array(4)), dtype="float64")


def test_the_parts_of_a_transformer_are_found_and_stay_so_after_a_patch(encoder):
    x = np.random.default_rng(0).normal(size=(3, 4))
    new = {"embed@0": 1, "layer_0.head_1@-1": 2, "layer_0.mlp": 3, "layer_0@1": 4}
    new |= {"layer_1.neuron_4@:2": 5, "layer_1.attention": 6, "layer_1.mlp_skip@2": 7}
    patched = gf.patch(encoder, new)
    for net in (encoder, patched):
        assert [(b.head_count, b.neuron_count) for b in blocks(net)] == [(2, 5)] * 2
    places = {name: Places(patched)[name] for name in new}
    keys = [place.sites[0].key for place in places.values()]
    with jax.enable_x64(True):
        seen = recorded(patched, gf.Padded(x[None]), keys, Rows(1, np.dtype("float64")))
    for key, (name, place) in zip(keys, places.items(), strict=True):
        assert np.all(place.read(place.sites[0], jax.device_get(seen[key])) == new[name]), name


def test_a_transformer_that_reads_two_inputs_is_patched_in_both():
    tower = (gf.transformer(1, heads=2, hidden=3) >> gf.reduce("mean")).init(STEPS)
    both = gf.graph(lambda a, b: (tower(a), tower(b))).init((STEPS, STEPS))
    patches, xs = {"layer_0.head_1": 3}, (XS / 8, -XS[:2])
    expected = [reference.run(gf.patch(tower, patches), x) for x in xs]
    assert_close(reference.run(gf.patch(both, patches), xs), expected)
    with pytest.raises(GlassfoldError, match="has 1 layer"):
        gf.patch(both, {"layer_1": 0})
    with pytest.raises(GlassfoldError, match="each layer to run once"):
        Parts.of(both, "heads")


def test_inspect_reads_neurons_and_positions():
    net = (gf.map(gf.dense(3, "tanh")) >> gf.reduce("sum") >> gf.dense(1)).init(STEPS)
    inside = gf.inspect(net, XS / 8)
    whole, part = inside[0], inside["net[0].neuron_1@-2:"]
    for field in ("state", "erosion", "relevance"):
        assert np.array_equal(getattr(part, field), getattr(whole, field)[-2:, 1])
    assert part.place in repr(part)
    patched = gf.patch(net, {(0, "neuron_1@-2:"): [4, 5]})
    assert_close(part.loss(np.array([4.0, 5.0])), patched(XS / 8), 1e-6)
    with pytest.raises(GlassfoldError, match="too short"):
        _ = inside["net[0]@9"].state


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"layer_2": 0}, "has 2 layers, from layer_0 to layer_1"),
        ({"layer_1.head_2": 0}, "has 2 heads, from head_0 to head_1"),
        ({"layer_1.neuron_5": 0}, "has 5 neurons"),
        ({"layer_1.head1": 0}, "Did you mean 'head_1'"),
        ({"nowhere": 0}, "no part named 'nowhere'"),
        ({7: 0}, "has no part 7"),
        ({1.5: 0}, "A place is a layer's number or name"),
        ({"layer_0@last": 0}, "a position or a range"),
        ({"net[2]@0": 0}, "has no positions"),
        ({"layer_0.head_0.neuron_0": 0}, "has no neurons"),
        ({"layer_0.head_0": [1, 2, 3]}, r"shape is \(3,\), but .* shape \(2,\), or one"),
        ({"layer_0@0": np.zeros((2, 4))}, r"shape is \(2, 4\)"),
        ({"layer_0@0:3": np.zeros((2, 4))}, "2 rows, for 3 positions"),
        ({"layer_0": np.nan}, "NaN"),
        ({"layer_0": "zero"}, "must be a number"),
        ({"layer_0": None}, "give 0"),
        ({"layer_0": gf.dense(3)}, r"must take Array\(4\) to Array\(4\), but it gives Array\(3\)"),
        ({"layer_0": lambda x: np.tanh(x)}, "cannot be applied"),
        ([0], "must be a dict"),
    ],
)
def test_wrong_places_and_values_are_refused(values, message):
    net = (gf.transformer(2, heads=2, hidden=5) >> gf.reduce("mean") >> gf.dense(1)).init(
        gf.Seq(gf.Array(4))
    )
    with pytest.raises(GlassfoldError, match=message):
        gf.patch(net, values)


def test_a_value_for_each_node_of_a_tree_is_refused():
    net = gf.map(gf.tanh).init(gf.Tree(gf.Array()))
    with pytest.raises(GlassfoldError, match="one value for all nodes"):
        gf.patch(net, {"each": gf.tree([1.0, 2.0])})
