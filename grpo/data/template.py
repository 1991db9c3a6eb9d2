"""--prompt-template."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from grpo.data.messages import Messages
from megatron_bridge.errors import UserError

# {column}, unless it is the argument of a LaTeX command: "\boxed{answer}" must not give the answer away.
_PLACEHOLDER = re.compile(r"\\[A-Za-z]+(?:\{(?!prompt\})\w*\})+|\{([^\W\d]\w*)\}")
_OTHER_SYNTAX = re.compile(
    r"\{\{\s*(?:[^\W\d][\w.]*)?\s*\}\}|\{\s+prompt\s*\}|\{prompt[\s!:.\[][^{}]*\}", re.IGNORECASE
)
# As a shell passes them on: two characters. LaTeX's commands that begin alike are none.
_LATEX = "e|eq|eg|u|i|ot|otin|abla|mid|leq|geq|ewline|oindent|onumber|parallel|subseteq"
_LINE_BREAK = re.compile(rf"(?<!\\)(?:\\r)?\\n(?!(?:{_LATEX})(?![A-Za-z]))")
_TAB = re.compile(r"(?<!\\)\\t(?![a-z])")


@dataclass(frozen=True)
class PromptTemplate:
    text: str
    names: tuple[str, ...]  # that it fills in, in lower case

    @staticmethod
    def of(typed: str) -> "PromptTemplate":
        text = _TAB.sub("\t", _LINE_BREAK.sub("\n", typed))
        if other := _OTHER_SYNTAX.search(text):
            raise UserError(
                f"--prompt-template has {other[0]}, which it would not fill in as you mean. Write a column as "
                "{prompt}, in single braces. LaTeX such as \\boxed{answer} needs no doubled ones."
            )
        names = tuple(sorted({name.lower() for name in _PLACEHOLDER.findall(text) if name}))
        if not names:
            raise UserError(
                "--prompt-template fills in nothing, so every prompt would be that same text. "
                "Put {prompt} where the question goes."
            )
        return PromptTemplate(text, names)

    def applied_to(
        self, prompt: str | Messages, values: Mapping[str, str], prompt_column: str | None
    ) -> str | Messages:
        """In a chat, it wraps the last message that is not the assistant's."""

        def filled(question: str) -> str:
            known = {**values, "prompt": question, prompt_column or "prompt": question}
            return _PLACEHOLDER.sub(lambda match: known[match[1].lower()] if match[1] else match[0], self.text)

        if isinstance(prompt, str):
            return filled(prompt)
        last = max(place for place, message in enumerate(prompt) if message["role"] != "assistant")
        return [*prompt[:last], prompt[last] | {"content": filled(prompt[last]["content"])}, *prompt[last + 1 :]]
