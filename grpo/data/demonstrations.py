"""--sft: a row's dialogue -> token ids, with a loss on the assistant's."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from grpo.data.chat_format import BREAK, MARK, ChatFormat, TemplateError, common_prefix_length, without_spaces
from grpo.data.messages import Messages, ToolSchemas
from grpo.data.prompts import BadPromptError, MaskedIds, Prompt, Tokenizer
from grpo.data.rows import Row

TEMPLATE_FLAG = "Give another with --chat-template-file."


class _RenderedReply(NamedTuple):
    text: str  # the dialogue up to the reply's end token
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
        pieces: list[list[_RenderedReply]] = []
        for reply in replies:
            if pieces and reply.text.startswith(pieces[-1][-1].text):
                pieces[-1].append(reply)
            else:
                pieces.append([reply])
        masked = [self._masked_ids(row, piece) for piece in pieces]
        longest = max((piece.ids for piece in masked), key=len)
        return replace(prompt, text=replies[-1].text, ids=longest, demonstration=masked)

    def _replies(self, context: Messages, demonstration: Messages, tools: ToolSchemas | None) -> list[_RenderedReply]:
        messages = context + demonstration
        replies = []
        for place in range(len(context), len(messages)):
            if messages[place]["role"] == "assistant":
                text, start = self._with_reply(messages[:place], messages[place], tools)
                replies.append(_RenderedReply(text[: self._end_of_reply(text, start)], start))
        return replies

    def _with_reply(self, history: Messages, reply: dict[str, Any], tools: ToolSchemas | None) -> _RenderedReply:
        """The history as the model gets it when it is to reply, and then the reply.

        A template may show the history otherwise once a reply follows: Mistral's then drops the system message.
        """
        chat_format = self.chat_format
        chat_format.check_shows(history, tools)
        follows_a_reply = history[-1]["role"] == "assistant"  # which is finished, and not to be continued
        before = chat_format.render(history, tools, is_finished=follows_a_reply)
        if not self.uses_template:
            return _RenderedReply(before + reply["content"] + (self.inner.eos_token or ""), len(before))

        def after_the_history(*messages: dict[str, Any], is_finished: bool = True) -> str:
            marked = history[-1] | {"content": history[-1]["content"] + MARK}
            return chat_format.render([*history[:-1], marked, *messages], tools, is_finished).rpartition(MARK)[2]

        without_reply = after_the_history(is_finished=follows_a_reply)
        with_reply = after_the_history(reply)
        if not before.endswith(without_reply):
            raise TemplateError(f"It is not clear where the chat template puts a reply. {TEMPLATE_FLAG}")
        self._check_shown(reply, with_reply)
        shown_history = before.removesuffix(without_reply)
        header = without_reply  # such as "<|im_end|>\n<|im_start|>assistant\n"
        if follows_a_reply:
            header = after_the_history({"role": "assistant", "content": BREAK}).partition(BREAK)[0]
        return _RenderedReply(shown_history + with_reply, len(shown_history) + common_prefix_length(header, with_reply))

    def _check_shown(self, reply: dict[str, Any], text: str) -> None:
        if without_spaces(reply["content"]) in without_spaces(text):
            return
        if "tool_calls" not in reply:
            raise TemplateError(f"The chat template leaves out part of a reply, such as its thinking. {TEMPLATE_FLAG}")
        self._warn_once("The chat template leaves out the text beside a tool call, so it is not trained on.", "beside")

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

    def _masked_ids(self, row: Row, replies: list[_RenderedReply]) -> MaskedIds:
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
