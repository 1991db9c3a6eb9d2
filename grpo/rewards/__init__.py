"""Built-in rewards, users' functions, and the worker processes that run them."""

from grpo.rewards.builtin import math_reward

__all__ = ["math_reward"]
