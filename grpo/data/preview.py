"""--preview: the first prompts exactly as the model will see them, and how long prompts are."""

import numpy as np

from grpo.data.loader import SCAN, PromptSet
from grpo.data.prompts import Prompt


def preview(prompts: PromptSet, count: int) -> str:
    def tokenized(index: int) -> Prompt:
        return prompts.tokenizer.prompt(prompts.rows[int(index)])

    lines = [f"{prompts.name}: {len(prompts.indices):,} rows of {prompts.rows.name}"]
    for index in prompts.indices[:count]:
        prompt = tokenized(index)
        lines += [f"--- row {index + 1}, {len(prompt.ids)} tokens ---", prompt.text]
        lines += [f"--- answer: {prompt.row.columns.get('answer')!r}"]
    lengths = np.array([len(tokenized(index).ids) for index in prompts.indices[:: len(prompts.indices) // SCAN + 1]])
    lines += [
        "",
        f"Tokens in {len(lengths):,} prompts: {lengths.min()} at least, median {np.median(lengths):.0f}, "
        f"95% up to {np.percentile(lengths, 95):.0f}, {lengths.max()} at most. "
        f"{(lengths > prompts.max_tokens).sum()} are over the limit of {prompts.max_tokens}, and would be dropped.",
        f"Columns for the reward: {', '.join(prompts.rows.missing_columns) or 'none'}",
    ]
    return "\n".join(lines) + "\n"
