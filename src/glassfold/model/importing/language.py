"""Importing a language model, with its tokenizer, chat template and settings for generation."""

import math
from dataclasses import replace
from typing import NamedTuple

from glassfold.core.primitives.weighted import token_count
from glassfold.core.types import expect_seq
from glassfold.data.notes import note
from glassfold.data.schema.pieces import PretrainedTokenizer
from glassfold.errors import GlassfoldError, in_prose
from glassfold.formats.pretrained import chat
from glassfold.formats.pretrained.checkpoint import Checkpoint
from glassfold.formats.pretrained.decoder_peers import check_language_model
from glassfold.formats.pretrained.decoders import generation_settings
from glassfold.formats.pretrained.families import import_language_model
from glassfold.formats.pretrained.inputs import read_tokenizer
from glassfold.layers.causal_transformer import context_length, end_tokens
from glassfold.model.importing.loaded import LoadedSource
from glassfold.tasks.language.prompts import Prompts
from glassfold.tasks.language.task import LanguageTask, NextToken
from glassfold.tasks.options import Options

# The settings that change what transformers writes without sampling, each with its harmless value.
_NOT_APPLIED = {
    **dict.fromkeys(["num_beams", "guidance_scale"], 1),
    **dict.fromkeys(["no_repeat_ngram_size", "min_length", "min_new_tokens", "penalty_alpha"], 0),
    **dict.fromkeys(["bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "stop_strings"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "sequence_bias"]),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config"]),
}


class Prompting(NamedTuple):
    """The options of an import that say how a language model is prompted."""

    system: str | None = None
    plain: bool = False

    def refuse(self) -> None:
        """Raise an error if either is given, since the model is of another kind."""
        if self.system is not None or self.plain:
            name = "plain" if self.plain else "system"
            raise GlassfoldError(f"The option {name} is for a language model. Leave it out.")


def load_language_model(checkpoint: Checkpoint, options: Options, asked: Prompting) -> LoadedSource:
    if options.data is not None or options.target is not None:
        raise GlassfoldError(
            "A language model has no target and no baselines, so it is imported without data. "
            "Afterwards, `glassfold evaluate` gives its perplexity on your texts."
        )
    if not isinstance(column := "text" if options.text is None else options.text, str):
        raise GlassfoldError("A language model reads one column of prompts. Give --text once.")
    frame, penalty = _frame(checkpoint, asked), _repetition_penalty(checkpoint)
    net, unknown = import_language_model(checkpoint)
    longest = context_length(net) or 0
    prompts = Prompts(PretrainedTokenizer(read_tokenizer(checkpoint), longest), end_tokens(net))
    if frame is not None:
        before, after, trims, _ = frame
        prompts = replace(prompts, is_chat=True, before=before, after=after, trims=trims)
    if not (has_tokenizer := bool(prompts.pieces.described)):
        note(
            f"{checkpoint.name} has no tokenizer, so the model cannot read text. Only its network, "
            "`model.net`, can be used, on token ids."
        )
    encode = prompts.tokens_of if has_tokenizer else None
    system = None if frame is None else (asked.system,)
    agreement = check_language_model(checkpoint, net, longest, unknown, encode, system)
    target = NextToken(token_count(expect_seq(net.dom).item))
    return LoadedSource(net, agreement, LanguageTask(target, column, prompts, penalty))


def _frame(checkpoint: Checkpoint, asked: Prompting) -> chat.Frame | None:
    """Return what the chat template puts around a prompt, or None if prompts are plain text."""
    template = None if asked.plain else chat.read_template(checkpoint)
    if asked.system is not None and template is None:
        reason = "--plain leaves out" if asked.plain else f"{checkpoint.name} does not have"
        raise GlassfoldError(
            f"A system message goes in a chat template, which {reason}. Leave out --system, and "
            "put the message at the start of each prompt."
        )
    if template is None:
        return None
    frame = chat.read_frame(checkpoint, template, asked.system)
    note(
        "Each prompt is put in the model's chat template, as a user's message. To continue plain "
        "text, import it with --plain."
        + " Any date that the template writes stays that of this import."
        * frame.has_date
    )
    return frame


def _repetition_penalty(checkpoint: Checkpoint) -> float:
    """Return the makers' repetition penalty, and tell of their settings that are not applied."""
    settings = generation_settings(checkpoint)
    left = [k for k, usual in _NOT_APPLIED.items() if settings.get(k) not in (None, [], usual)]
    if left:
        note(
            f"The model's makers generate with {in_prose(left)}, which glassfold does not apply, "
            "so its text may differ from theirs."
        )
    if not 0 < (penalty := float(settings.get("repetition_penalty") or 1)) < math.inf:
        raise ValueError("repetition_penalty must be above 0")
    if penalty != 1:
        note(
            f"As the model's makers ask, predict applies a repetition penalty of {penalty:g}. "
            "Explanations and perplexity are of the model's own probabilities, without it."
        )
    return penalty
