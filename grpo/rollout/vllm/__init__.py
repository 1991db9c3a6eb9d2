"""The adapter for vLLM. Nothing outside this package imports it."""
