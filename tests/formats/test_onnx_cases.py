import re
from pathlib import Path

from onnx_cases import OPERATORS, PASSING, outcomes, single_node_cases

# Why a case may be refused: its types, an attribute, or one of a few forms that the docs list.
REASONS = (
    r"not float32|whole numbers|is empty|empty tensor|converts to|not supported|training mode"
    r"|exponent must|peepholes|sequence_lens|negative pads|as wide as its window|opset 9"
    r"|its opset is 1,|output does not depend|is text"
)
STANDARD = {name for name in OPERATORS if "." not in name}
# Alone, these have no case that is a network. test_onnx_masks.py has them within graphs.
WITHIN_GRAPHS = {"Cast", "CastLike", "SplitToSequence", "SequenceAt", "Where", "And", "Or", "Not"}
WITHIN_GRAPHS |= {"Equal"}  # its cases are of integers; test_onnx_steps.py has numbers


def test_each_node_case_passes_or_is_refused_for_a_stated_reason():
    found = outcomes(were_passing=False)  # test_released.py runs the others
    assert [f for f in found if f[2] != "passed" and not re.search(REASONS, f[2])] == []
    passed = PASSING | {name for _, name, result in found if result == "passed"}
    tried = {c.model.graph.node[0].op_type for c in single_node_cases() if c.name in passed}
    assert STANDARD - tried <= WITHIN_GRAPHS


def test_the_docs_list_exactly_the_supported_operators():
    page = (Path(__file__).parents[2] / "docs/reference/onnx.md").read_text(encoding="utf-8")
    table = page[page.index("| Operators |") :].split("\n\n")[0]
    listed = {
        name for row in table.split("\n")[2:] for name in re.findall(r"\w+", row.split("|")[1])
    }
    assert listed == STANDARD
