"""grpo-eval: comparing checkpoints and models on held-out prompts."""
