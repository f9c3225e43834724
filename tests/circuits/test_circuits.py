"""`circuit`, on tiny language models, against edge patching by brute force."""

import json
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import reference
import tiny_decoders
from edge_patching import Oracle, log_softmax
from safetensors.numpy import load_file, save_file
from samples import notes

import glassfold as gf
from glassfold.circuits.choosing import Faithfulness, connected, most_faithful
from glassfold.circuits.edges import Edges
from glassfold.cli import main
from glassfold.errors import GlassfoldError
from glassfold.serve.answers import Answers
from glassfold.serve.messages import Settings

# In the tiny tokenizer each word after a space is one token, and so is each other character.
ROWS = pd.DataFrame(
    [
        ["a cat sat on the", "b dog sat to the", " mat", " dog"],
        ["a dog and the cat", "a mat and the dog", " sat", " on"],
        ["b mat to the", "a cat on the", " cat", " and"],
        ["c the cat and", "c the dog to", " dog", " the"],
        ["d sat on the mat", "a sat on the cat", " and", " to"],
        ["e and the dog", "b to the mat", " to", " cat"],
    ],
    columns=["text", "baseline", "output", "against"],
)


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    made = {}

    def family(name):
        if name not in made:
            folder = getattr(tiny_decoders, name)(tmp_path_factory.mktemp(name))
            weights = load_file(folder / "model.safetensors")
            table = weights["wte.weight" if name == "gpt2" else "model.embed_tokens.weight"]
            one, other = (ord(letter) - 30 for letter in "xy")  # these are to nearly agree
            table[other] = table[one] + 0.002 * table[other]
            save_file(weights, folder / "model.safetensors")
            made[name] = tiny_decoders.imported(folder), Oracle(folder)
        return made[name]

    return family


@pytest.fixture(scope="module")
def model(families):
    return families("gpt2")[0]


@pytest.fixture(scope="module")
def found(model):
    return model.circuit(ROWS, edges=30)


def tokens(model, text):
    return model.prompts.encode(text).tokens


def names(circuit):
    return {(edge["from"], edge["to"]) for edge in circuit.edges}


def run_term(circuit, *pair):
    """The log-probabilities of the circuit's network, in NumPy, which saves compiling it."""
    return log_softmax(np.array(reference.run(circuit.net, tuple(map(list, pair)))))


def measured(model, oracle, rows, edges):
    """The mean of the output's log-probability less the other's, with only these edges."""
    total = 0
    for row in rows.to_dict("records"):
        for column, sign in ("output", 1), ("against", -1):
            answer = model.prompts.continuation(row.get(column, ""))
            both = ([*tokens(model, row[c]), *answer] for c in ("text", "baseline"))
            each = oracle.log_probabilities(*both, edges)[-1 - len(answer) : -1]
            total += sign * each[range(len(answer)), answer].sum()
    return total / len(rows)


def assert_judged_as_by_the_oracle(model, oracle, circuit, rows):
    rows = rows.iloc[np.array(circuit.judging_rows) - 1]
    kept, text, baseline = (
        measured(model, oracle, rows, edges) for edges in (names(circuit), set(oracle.edges), ())
    )
    ours = circuit.circuit_output, circuit.output, circuit.baseline_output
    np.testing.assert_allclose(ours, (kept, text, baseline), atol=1e-4)
    assert min(abs(kept - text), abs(kept - baseline)) > 1e-3
    assert circuit.faithfulness == pytest.approx((kept - baseline) / (text - baseline), abs=1e-3)


@pytest.mark.parametrize("name", ["gpt2", "qwen2"])
def test_a_circuit_and_its_faithfulness_are_those_of_patching_edge_by_edge(families, name):
    model, oracle = families(name)
    circuit = model.circuit(ROWS, edges=30)
    assert len(circuit.edges) == 30
    assert sorted(circuit.choosing_rows + circuit.judging_rows) == [1, 2, 3, 4, 5, 6]
    assert_judged_as_by_the_oracle(model, oracle, circuit, ROWS)
    pair = tokens(model, ROWS.text[0]), tokens(model, ROWS.baseline[0])
    expected = oracle.log_probabilities(*pair, names(circuit))
    np.testing.assert_allclose(run_term(circuit, *pair), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["gpt2", "qwen2"])
def test_each_score_is_the_effect_of_patching_that_edge_where_the_change_is_small(families, name):
    model, oracle = families(name)
    rows = ROWS.assign(text=[f"x{t[1:]}" for t in ROWS.text])
    rows = rows.assign(baseline=[f"y{t[1:]}" for t in ROWS.text])
    circuit = model.circuit(rows, edges=5)
    frame, chosen = circuit.to_frame(), rows.iloc[np.array(circuit.choosing_rows) - 1]
    edges = [*zip(frame["from"], frame["to"], strict=True)]
    assert sorted(edges) == sorted(oracle.edges) and frame.kept.sum() == len(circuit.edges)
    whole = measured(model, oracle, chosen, set(edges))
    some = frame.index[::4]
    effects = [whole - measured(model, oracle, chosen, set(edges) - {edges[i]}) for i in some]
    np.testing.assert_allclose(frame.score[some], effects, atol=0.02 * frame.score.abs().max())


def test_scores_add_up_through_every_part(model, families, found):
    frame, chosen = found.to_frame(), ROWS.iloc[np.array(found.choosing_rows) - 1]
    oracle = families("gpt2")[1]
    whole = measured(model, oracle, chosen, set(oracle.edges)) - measured(model, oracle, chosen, ())
    into = frame.groupby(frame.to.str.replace(r"\.(query|key|value)", "", regex=True)).score.sum()
    out_of = frame.groupby("from").score.sum()
    np.testing.assert_allclose([into.pop("logits"), out_of.pop("embed")], whole, atol=1e-4)
    pd.testing.assert_series_equal(into, out_of, check_names=False, atol=1e-4)


@pytest.mark.parametrize(("edges", "share", "column"), [(10_000, 1, "text"), (0, 0, "baseline")])
def test_with_all_edges_it_is_the_model_and_with_none_the_baseline(model, edges, share, column):
    circuit = model.circuit(ROWS, edges=edges)
    assert circuit.faithfulness == pytest.approx(share, abs=1e-4)
    assert circuit.to_frame().kept.mean() == share
    ours = run_term(circuit, tokens(model, ROWS.text[0]), tokens(model, ROWS.baseline[0]))
    logits = np.asarray(model.net(tokens(model, ROWS[column][0])))
    np.testing.assert_allclose(ours, log_softmax(logits), atol=1e-4)
    assert ElementTree.fromstring(circuit._repr_svg_()).tag.endswith("svg")


def test_long_answers_and_prompts_of_many_lengths(model, families):
    rows = ROWS.assign(output=[" mat and", " sat", "xz", " dog", " to the cat", " to"])
    rows.loc[1, ["text", "baseline"]] += " and the cat sat on the mat"
    with pytest.warns(gf.GlassfoldWarning, match="give ' xz'"):
        circuit = model.circuit(rows[:3], test=rows[3:], edges=30)
    assert (circuit.choosing_rows, circuit.judging_rows) == ([1, 2, 3], [1, 2, 3])
    assert_judged_as_by_the_oracle(model, families("gpt2")[1], circuit, rows[3:])
    oracle, scores = families("gpt2")[1], circuit.to_frame().query("to == 'logits'").score
    ends = [measured(model, oracle, rows[:3], edges) for edges in (set(oracle.edges), ())]
    assert scores.sum() == pytest.approx(ends[0] - ends[1], abs=1e-4)


def test_without_against_it_is_of_the_log_probability(model, families):
    rows = ROWS.drop(columns="against")
    assert_judged_as_by_the_oracle(model, families("gpt2")[1], model.circuit(rows, edges=30), rows)


def test_the_rows_that_judge_have_no_say_in_the_edges(model, found):
    rows = ROWS.copy()
    rows.loc[np.array(found.judging_rows) - 1, "output"] = "7"
    other = model.circuit(rows, edges=30)
    assert other.edges == found.edges and other.faithfulness != found.faithfulness
    assert "that did not choose it" in str(found) and found.seen == 0


def test_a_text_that_both_chooses_and_judges_is_pointed_out(model):
    twice = model.circuit(pd.concat([ROWS[:3]] * 2), edges=5)
    assert np.diff(twice.judging_rows).tolist() == [3]
    with notes() as told:
        circuit = model.circuit(ROWS[:4], test=ROWS[3:], edges=5)
    assert circuit.seen == 1 and "1 of 3 also chose it" in str(told)


def test_the_saved_circuit_is_run_explained_shown_and_exported(model, families, found, tmp_path):
    model.circuit(ROWS, edges=30, out=tmp_path / "circuit.gf")
    saved, oracle = gf.Model.load(tmp_path / "circuit.gf"), families("gpt2")[1]
    pair = tokens(model, ROWS.text[0]), tokens(model, ROWS.baseline[0])
    expected = oracle.log_probabilities(*pair, names(found))
    predicted = saved.predict(ROWS[:1]).to_dict()
    assert predicted["predictions"] == [model.prompts.decode([expected[-1].argmax()])]
    assert predicted["log_probabilities"] == pytest.approx([expected[-1].max()], abs=1e-4)

    row = ROWS[:1].assign(output=" mat and", against=" dog to")
    reasons = saved.explain(row, row=1)
    ends = [measured(model, oracle, row, edges) for edges in (names(found), ())]
    assert [reasons.output, reasons.baseline_output] == pytest.approx(ends, abs=1e-4)
    assert {each["feature"] for each in reasons.scores if each["score"]} == {"a", "cat", "on"}
    assert abs(reasons.residual) < 1e-4

    assert "layer_1" in saved.show() and "A circuit of 30" in saved.show()
    saved.export(tmp_path / "circuit.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "circuit.onnx")
    given = iter(pair)
    feed = {
        each.name: np.array([next(given) if len(each.shape) == 2 else len(pair[0])], np.int64)
        for each in session.get_inputs()
    }
    np.testing.assert_allclose(log_softmax(session.run(None, feed)[0][0]), expected, atol=1e-4)


def test_a_circuit_is_served_and_is_not_looked_inside(found):
    row, service = ROWS[["text", "baseline"]][:1], Answers(found.model, Settings("model", ""))
    reply = service.reply("/predict", json.dumps({"rows": row.to_dict("records")}).encode())
    assert json.loads(reply.body)["predictions"] == list(found.model.predict(row))
    with pytest.raises(GlassfoldError, match="not for a circuit"):
        found.model.explain(ROWS, row=1, lens=True)


def test_the_command_prints_and_draws_every_edge(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model.save("tiny.gf"), ROWS.to_csv("<rows>.csv", index=False)
    with pytest.raises(SystemExit) as stopped:
        main(["circuit", "tiny.gf", "<rows>.csv", "--edges", "12", "--out", "c.svg", "--json"])
    assert stopped.value.code == 0
    printed = json.loads(capsys.readouterr().out)
    assert len(printed["edges"]) == 12 and len(printed["judging_rows"]) == 2
    picture = ElementTree.parse("c.svg")
    drawn = [title.text.split(":")[0] for title in picture.iterfind(".//{*}path/{*}title")]
    assert Counter(drawn) == Counter(f"{e['from']} → {e['to']}" for e in printed["edges"])
    assert f"{printed['faithfulness']:.2f}" in picture.find("{*}title").text


def test_rows_of_uneven_lengths_are_left_out_with_a_warning(model):
    with notes() as told:
        circuit = model.circuit(ROWS.replace("a cat on the", "a the"), edges=5)
    assert "differ in their numbers of tokens, left out. The first is row 3" in str(told)
    assert 3 not in circuit.choosing_rows + circuit.judging_rows


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (ROWS.drop(columns="baseline"), {}, "lacks 1 column .*baseline"),
        (ROWS[:0], {}, "no data rows"),
        (ROWS.replace(" sat", ""), {}, "Row 2 .* has no output"),
        (ROWS.assign(baseline="a"), {}, "row 1 has 5 tokens and its baseline has 1"),
        (ROWS.assign(baseline=ROWS.text), {}, "no difference for a circuit to keep"),
        (ROWS, {"edges": -1}, "edges must be"),
        (ROWS, {"out": "circuit.png"}, "must end in .svg"),
    ],
)
def test_bad_input_is_refused_by_its_cause(model, rows, options, message):
    with pytest.raises(GlassfoldError, match=message):
        model.circuit(rows, **options)


@pytest.mark.parametrize("place", ["layer_0.head_1", "layer_1.mlp", "layer_0", "layer_0.attention"])
def test_a_patched_model_is_refused(model, place):
    with pytest.raises(GlassfoldError, match=r"gf\.patch"):
        model.patch({place: 0}).circuit(ROWS)


def test_gpt2_has_the_published_number_of_edges():
    assert Edges(12, 12).exists.sum() == 32_491


@pytest.mark.parametrize("count", [0, 1, 2, 7, 40, 200, 10_000])
def test_every_chosen_edge_is_on_a_path_from_the_embedding_to_the_logits(count):
    edges = Edges(4, 3)
    mask = connected(edges, np.random.default_rng(count).random(edges.exists.shape), count)
    pairs = [(source, edges.owners[into]) for source, into in np.argwhere(mask)]
    sources, targets = ({pair[side] for pair in pairs} for side in (0, 1))
    assert sources - {0} == targets - {len(mask)} and not (mask & ~edges.exists).any()
    assert mask.sum() == min(count, edges.exists.sum()) or 0 < mask.sum() < count < 10


def test_an_edge_that_leads_nowhere_gives_way_to_a_whole_path():
    edges = Edges(1, 1)  # the inputs are a query, a key, a value, the MLP and the logits
    priority = np.array([[9, 0, 0, 5, 1], [0, 0, 0, 0, 0], [0, 0, 0, 0, 4]], float)
    assert np.argwhere(connected(edges, priority, 2)).tolist() == [[0, 3], [2, 4]]


@pytest.mark.parametrize("start", [0.2, 1.6])
def test_the_balance_of_signs_brings_the_faithfulness_near_one(start):
    edges = Edges(4, 3)
    scores = np.random.default_rng(0).normal(0.01, 0.1, edges.exists.shape) * edges.exists
    scores[0, -1] += 1 - scores[:, -1].sum()
    sums = []

    def measure(mask):
        sums.append(scores[mask].sum())
        return Faithfulness(start + 0.3 * (sums[-1] - sums[0]), 0.01)

    best = most_faithful(edges, scores, 100, measure)
    assert len(sums) == 2 and measure(best).share == pytest.approx(1, abs=0.15)
