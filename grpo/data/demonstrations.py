"""--sft: a row's dialogue -> token ids, with a loss on the assistant's."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from grpo.data.chat_format import ChatFormat, TemplateError, common_prefix_length
from grpo.data.messages import Messages, ToolSchemas
from grpo.data.prompts import BadPromptError, MaskedIds, Prompt, Tokenizer
from grpo.data.rows import Row


class _Reply(NamedTuple):
    text: str  # the dialogue as it is rendered when this is its last message, up to the reply's end token
    start: int


class DemonstrationTokenizer(Tokenizer):
    """Its prompts are whole dialogues."""

    length_flag = "--max-total-tokens"

    @cached_property
    def chat_format(self) -> ChatFormat:
        return ChatFormat(self)

    def prompt(self, row: Row) -> Prompt:
        prompt = super().prompt(row)
        assert row.demonstration
        try:
            replies = self._replies(prompt.messages, row.demonstration, prompt.tools)
        except TemplateError as error:
            raise BadPromptError(f"{row.place}: {error}") from error
        # A template may change earlier replies, as when it strips their thinking. Each then needs a piece of its own.
        pieces: list[list[_Reply]] = []
        for reply in replies:
            if pieces and reply.text.startswith(pieces[-1][-1].text):
                pieces[-1].append(reply)
            else:
                pieces.append([reply])
        masked = [self._masked_ids(row, piece) for piece in pieces]
        longest = max((piece.ids for piece in masked), key=len)
        return replace(prompt, text=replies[-1].text, ids=longest, demonstration=masked)

    def _replies(self, context: Messages, demonstration: Messages, tools: ToolSchemas | None) -> list[_Reply]:
        messages = context + demonstration
        self.chat_format.check_shows(messages, tools)
        replies = []
        for place in range(len(context), len(messages)):
            if messages[place]["role"] == "assistant":
                # An earlier reply of the assistant's is finished, and not to be continued.
                before = self.chat_format.render(messages[:place], tools, messages[place - 1]["role"] == "assistant")
                after = self.chat_format.render(messages[: place + 1], tools, is_finished=True)
                if not self.uses_template:
                    after += self.inner.eos_token or ""
                start = common_prefix_length(before, after)
                replies.append(_Reply(after[: self._end_of_reply(after, start)], start))
        return replies

    def _end_of_reply(self, text: str, start: int) -> int:
        """What a template puts after the end token, such as a newline, the model never writes."""
        ends = []
        for token in self.inner.convert_ids_to_tokens(self.end_tokens):
            if token and (found := text.rfind(token, start)) >= 0:
                ends.append(found + len(token))
        if not ends:
            problem = "The chat template ends a reply with none of the model's end tokens, so it can't learn to stop."
            self._warn_once(problem, kind="no end token")
        return max(ends, default=len(text))

    def _masked_ids(self, row: Row, replies: list[_Reply]) -> MaskedIds:
        text = replies[-1].text
        encoded = self.inner(text, add_special_tokens=self.adds_special_tokens(text), return_offsets_mapping=True)
        ids = np.array(encoded["input_ids"], np.int32)
        self._check_round_trip(row, text, encoded["input_ids"])
        starts, ends = np.array(encoded["offset_mapping"]).T
        loss_mask = np.zeros(len(ids), bool)
        for reply in replies:
            loss_mask |= (ends > reply.start) & (starts < len(reply.text))
        loss_mask[0] = False
        if not loss_mask.any() or ids.max() >= self.model_vocab:
            problem = "the reply gives no tokens, or ids beyond the model's. Check the chat template and the tokenizer"
            raise BadPromptError(f"{row.place}: {problem}.")
        return MaskedIds(ids, loss_mask)
