"""--preview: the first prompts exactly as the model will see them, and how long prompts are."""

import itertools
import sys
from dataclasses import replace

import numpy as np

from grpo.data.loader import PromptSet


def preview(prompts: PromptSet, count: int) -> str:
    of_any_length = replace(prompts, max_tokens=sys.maxsize)
    lines = [f"{prompts.name}: {len(prompts.indices):,} rows of {prompts.rows.name}"]
    for prompt in itertools.islice(filter(None, map(of_any_length.get, prompts.indices)), max(count, 0)):
        lines += [f"--- row {(prompt.row_number or 0) + 1}, {len(prompt.ids)} tokens ---", prompt.text]
        lines += [f"--- answer: {prompt.row.columns.get('answer')!r:.2000}"]
    lengths = np.array([len(prompt.ids) for prompt in filter(None, map(of_any_length.get, prompts.scanned))])
    lines += [
        "",
        f"Tokens in {len(lengths):,} prompts: {lengths.min()} at least, median {np.median(lengths):.0f}, "
        f"95% up to {np.percentile(lengths, 95):.0f}, {lengths.max()} at most. "
        f"{(lengths > prompts.max_tokens).sum()} are over the limit of {prompts.max_tokens}, and would be dropped.",
        f"Columns for the reward: {', '.join(prompts.rows.missing_columns) or 'none'}",
    ]
    return "\n".join(lines) + "\n"
