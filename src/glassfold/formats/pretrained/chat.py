"""Reads a chat template, and reduces it to the text that it puts before and after a message.

So a template runs only on import, and a model file holds no code.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from glassfold.errors import GlassfoldError
from glassfold.files import read_bytes
from glassfold.formats.pretrained.checkpoint import Checkpoint
from glassfold.formats.pretrained.inputs import read_special_tokens

SECONDS = 20.0  # for a template, which needs a few milliseconds
_MARK = "Glassfold's own message"
_MESSAGES = [_MARK, " Spaces\n", "", "a", 'Why?\n\n<b>"Ünï" & 映画</b> {{ 1 }} \\ %s\tEnd. ' * 40]


class Frame(NamedTuple):
    """What a chat template makes of one message of a user's, for the model to answer."""

    before: str
    after: str
    trims: bool  # whether it takes the spaces off the ends of the message
    has_date: bool  # whether it may have written today's date


def read_template(checkpoint: Checkpoint) -> str | None:
    """Return the checkpoint's chat template, or None if it has none."""
    if (path := checkpoint.folder / "chat_template.jinja").is_file():
        return read_bytes(path).decode().replace("\r\n", "\n")
    template = checkpoint.settings("tokenizer_config.json").get("chat_template")
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}
    if isinstance(template, dict):
        if "default" not in template:
            raise _refusal(checkpoint, "comes in several kinds, and none is named default")
        template = template["default"]
    return str(template) if template else None


def conversation(message: str, system: str | None) -> list[dict[str, str]]:
    turns = {"system": system, "user": message}
    return [{"role": role, "content": text} for role, text in turns.items() if text is not None]


def read_frame(checkpoint: Checkpoint, template: str, system: str | None) -> Frame:
    """Return the frame of a template, or refuse one that does more than frame a message."""
    common: dict[str, object] = {"add_generation_prompt": True, "tools": None, "documents": None}
    common |= read_special_tokens(checkpoint)
    variables = [common | {"messages": conversation(text, system)} for text in _MESSAGES]
    texts = _render(checkpoint, {"template": template, "variables": variables})
    before, _, after = texts[0].partition(_MARK)
    if system and system.strip() not in before + after:
        raise _refusal(checkpoint, "leaves out or rewrites a system message")
    for trims in (False, True):
        if texts == [before + (text.strip() if trims else text) + after for text in _MESSAGES]:
            return Frame(before, after, trims, "strftime_now" in template)
    raise _refusal(checkpoint, "does more with a message than put fixed text around it")


def _render(checkpoint: Checkpoint, request: dict[str, object]) -> list[str]:
    command = [sys.executable, "-P", str(Path(__file__).with_name("chat_sandbox.py"))]
    try:
        done = subprocess.run(
            command, input=json.dumps(request).encode(), capture_output=True, timeout=SECONDS
        )
    except subprocess.TimeoutExpired:
        raise _refusal(checkpoint, f"did not finish in {SECONDS:g} seconds") from None
    answer = {"error": "its process ended early"} if done.returncode else json.loads(done.stdout)
    if "error" in answer:
        raise _refusal(checkpoint, f"failed with {answer['error']!r}")
    return list(answer["texts"])


def _refusal(checkpoint: Checkpoint, problem: str) -> GlassfoldError:
    return checkpoint.unreadable(
        f"its chat template {problem}. To write each whole prompt yourself, import it with --plain"
    )
