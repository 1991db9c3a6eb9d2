"""A Hugging Face model as a megatron-core policy. Knows nothing of GRPO or vLLM."""
