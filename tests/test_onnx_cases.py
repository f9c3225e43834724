import re
from pathlib import Path

from onnx_cases import OPERATORS, outcomes

# Why a case may be refused: its types, an attribute, or one of a few forms that the docs list.
REASONS = (
    r"not float32|whole numbers|is empty|empty tensor|converts to|not supported|training mode"
    r"|exponent must|peepholes|sequence_lens|negative pads|as wide as its window|opset 9"
)


def test_each_node_case_passes_or_is_refused_for_a_stated_reason():
    found = outcomes()
    assert [f for f in found if f[2] != "passed" and not re.search(REASONS, f[2])] == []
    assert set(OPERATORS) - {kind for kind, _, r in found if r == "passed"} <= {
        "Cast"
    }  # they all convert


def test_the_docs_list_exactly_the_supported_operators():
    page = (Path(__file__).parents[1] / "docs" / "onnx.md").read_text(encoding="utf-8")
    table = page[page.index("| Operators |") :].split("\n\n")[0]
    listed = {
        name for row in table.split("\n")[2:] for name in re.findall(r"\w+", row.split("|")[1])
    }
    assert listed == set(OPERATORS)
