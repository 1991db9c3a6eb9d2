"""Rows -> token ids, once. From here to the loss nothing is tokenized again."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError

from grpo.config.schema import DataSettings
from grpo.data.rows import Row
from megatron_bridge.errors import UserError
from megatron_bridge.packing.sequence import Ids
from megatron_bridge.source import Source


@dataclass(frozen=True)
class Prompt:
    row: Row
    text: str  # exactly as the model sees it
    ids: Ids
    row_number: int | None = None  # in its data, counted from 0


class Tokenizer:
    def __init__(self, source: Source, data: DataSettings) -> None:
        self.inner = _load(source.folder)
        self.data = data
        self.end_tokens = sorted(source.end_tokens | {self.inner.eos_token_id} - {None})
        # The model's rows past the tokenizer's last id are padding: never sampled, and not in the softmax.
        known = max(self.inner.get_vocab().values()) + 1
        self.vocab = known if known < source.architecture.vocab else None
        self.model_vocab = source.architecture.vocab
        for key in data.chat_template_args:
            if not data.chat_template or key not in str(self.inner.chat_template):
                raise UserError(
                    f"--chat-template-args sets {key}, which this model's chat template does not use. Leave it out."
                )

    def prompt(self, row: Row) -> Prompt:
        messages = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
        if self.data.system_prompt is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.data.system_prompt}, *messages]
        if self.inner.chat_template and self.data.chat_template:
            options = {"tokenize": False, "add_generation_prompt": True, **self.data.chat_template_args}
            try:
                text = self.inner.apply_chat_template(messages, **options)
            except TemplateError as error:
                raise UserError(
                    f"The chat template refuses the prompt {messages!r:.200}: {error}. Change its roles."
                ) from error
            ids = self.inner.encode(text, add_special_tokens=False)  # the template has put them in
        else:
            plain = "\n\n".join(message["content"] for message in messages)
            ids = self.inner.encode(plain, add_special_tokens=not plain.startswith(self.inner.bos_token or "\0"))
            text = self.inner.decode(ids)
        if max(ids) >= self.model_vocab:
            raise UserError(
                f"The tokenizer gives id {max(ids)}, and the model has {self.model_vocab}. Use its own tokenizer."
            )
        return Prompt(row, text, np.array(ids, np.int32))

    def completion(self, ids: Sequence[int]) -> str:
        text: str = self.inner.decode(ids[:-1] if ids[-1] in self.end_tokens else ids, skip_special_tokens=True)
        return text


def _load(folder: Path) -> Any:
    from transformers import AutoTokenizer

    advice = "Save the model's tokenizer into that folder."
    if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json", "tokenizer.model", "tekken.json")):
        raise UserError(f"{folder} has no tokenizer. {advice}")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # tokenizers raises a bare Exception
        raise UserError(f"The tokenizer in {folder} can't be loaded ({error}). {advice}") from error
