# Two-digit sums with a 135M model, in a few minutes on two CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: builtin:arithmetic
system_prompt: Answer briefly.
dtype: float32  # on a GPU too, where bfloat16 reached a lower reward with each of two seeds
steps: 20
prompts_per_step: 4
group_size: 8
max_prompt_tokens: 256
max_new_tokens: 16
lr: 1e-5
eval_every: 5
