"""GRPO for language models: the algorithm, and the run around it."""
