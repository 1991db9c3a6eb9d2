"""From prompts to scored rollouts: the vLLM engine, its weights, and the records."""
