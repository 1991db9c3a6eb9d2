# Qwen3-0.6B on GSM8K, on one GPU. This is the default where there are GPUs.
#   python train.py --recipe qwen3-0.6b
model: Qwen/Qwen3-0.6B
data: openai/gsm8k:main
system_prompt: Reason step by step, and put the final answer in \boxed{}.
chat_template_args: {enable_thinking: false}
steps: 100
prompts_per_step: 16
group_size: 8
max_prompt_tokens: 512
max_new_tokens: 512
lr: 2e-6
eval_every: 10
