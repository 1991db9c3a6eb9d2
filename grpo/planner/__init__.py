"""The memory model and the layout search. Needs only a config.json, and imports neither torch, megatron nor vLLM."""
