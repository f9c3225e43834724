"""Reads a model's folder, here or on the Hugging Face hub. Only data is read, and never code."""

import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, final

from glassfold.errors import GlassfoldError, raise_if_ours, require_extra
from glassfold.files import PathLike, existing, read_bytes

HUB = "hf:"
ONNX_ROUTE = (
    "Export the model to ONNX, as with `optimum-cli export onnx --model NAME FOLDER` or "
    "`torch.onnx.export`, and import that file."
)
_DESCRIPTIONS = [
    *("*config*.json", "modules.json", "tokenizer.json", "added_tokens.json"),
    *("special_tokens_map.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("chat_template.jinja", "chat_template.json"),
]
_WEIGHTS = ["model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"]
_ONNX = ["model.onnx", "onnx/model.onnx"]


def is_checkpoint(source: object) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    return str(source).startswith(HUB) or (Path(source) / "config.json").is_file()


@final
@dataclass(frozen=True)
class Checkpoint:
    """The folder of a pretrained model, with its configuration, tokenizer and weights."""

    name: str  # as the user gave it
    folder: Path

    @staticmethod
    def at(source: PathLike) -> "Checkpoint":
        """Open a local folder, or download a Hugging Face model's configuration.

        A model's weights are downloaded later, if they are needed.
        """
        name = str(source)
        if name.startswith(HUB):
            return Checkpoint(name, _download(name, _DESCRIPTIONS))
        return Checkpoint(name, existing(source))

    def read_json(self, file: str) -> Any:
        """Return the contents of a JSON file, or None if there is no such file."""
        if not (path := self.folder / file).is_file():
            return None
        try:
            return json.loads(read_bytes(path))
        except (ValueError, RecursionError) as error:
            raise GlassfoldError(f"The {file} of {self.name} is damaged: {error}.") from None

    def settings(self, file: str) -> dict[str, Any]:
        """Return the settings in a JSON file, or an empty dict if there is no such file."""
        if not isinstance(content := self.read_json(file), dict | None):
            raise GlassfoldError(
                f"The {file} of {self.name} is damaged: the file must hold a JSON object of "
                "settings."
            )
        return content or {}

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        if not isinstance(config := self.read_json("config.json"), dict):
            raise GlassfoldError(
                f"{self.name} has no config.json, so it is not a model that transformers or timm "
                "saved."
            )
        return config

    def weight_files(self) -> list[Path]:
        self.fetch(_WEIGHTS)
        if (whole := self.folder / _WEIGHTS[0]).is_file():
            return [whole]
        index = self.read_json(_WEIGHTS[1])
        shards = sorted({Path(name).name for name in index["weight_map"].values()} if index else ())
        return [existing(self.folder / name) for name in shards]

    def onnx_file(self) -> Path | None:
        self.fetch(_ONNX)
        return next((path for name in _ONNX if (path := self.folder / name).is_file()), None)

    def refusal(self, problem: str) -> GlassfoldError:
        """Return the error for a problem that exporting the model to ONNX may solve."""
        return GlassfoldError(f"Cannot import {self.name}: {problem}. {ONNX_ROUTE}")

    def unreadable(self, problem: str) -> GlassfoldError:
        """Return the error for a problem that exporting the model to ONNX would not solve."""
        return GlassfoldError(f"Cannot import {self.name}: {problem}.")

    def fetch(self, patterns: list[str]) -> None:
        if self.name.startswith(HUB):  # from the same commit, which the folder is named for
            # The hub's client complains if no pattern matches, and config.json always does.
            _download(self.name, [*patterns, "config.json"], self.folder.name)


def _download(name: str, patterns: list[str], commit: str | None = None) -> Path:
    """Download the files that match these patterns from the hub, and return their folder."""
    require_extra("huggingface_hub", "pretrained")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined, unused-ignore]

    class DelayedBar(tqdm):
        """A progress bar that appears only if there is something to wait for."""

        def __init__(self, *given: Any, **named: Any) -> None:
            super().__init__(*given, **named | {"delay": 2, "leave": False})  # type: ignore[no-untyped-call, unused-ignore]

    repository, _, revision = name.removeprefix(HUB).partition("@")
    try:
        folder = snapshot_download(
            repository,
            revision=commit or revision or None,
            allow_patterns=patterns,
            tqdm_class=DelayedBar,
        )
    except Exception as error:  # of the hub, of the connection or of the name
        raise_if_ours(error)
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise GlassfoldError(
            f"Cannot fetch {name}: {cause}. Check the name, which must have the form "
            "hf:OWNER/MODEL, or give a folder that holds the model."
        ) from None
    return Path(folder)
