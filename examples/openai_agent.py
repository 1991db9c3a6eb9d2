"""An agent that knows only the openai client. It answers, is asked to check, and answers again.

python train.py --recipe demo --agent examples/openai_agent.py:check_twice --max-total-tokens 256
"""

from typing import Any

from openai import AsyncOpenAI

from grpo.rewards import math_reward

# One for all episodes: making a client loads certificates, which would block the others. Each sets its own address.
CLIENT = AsyncOpenAI(base_url="http://127.0.0.1", api_key="any")


async def check_twice(row: dict[str, Any], chat: Any) -> dict[str, float]:
    completions = CLIENT.with_options(base_url=chat.base_url).chat.completions
    messages = list(row["prompt"])
    first = (await completions.create(model="any", messages=messages)).choices[0].message
    messages += [first, {"role": "user", "content": "Check that, and give your final answer."}]
    second = (await completions.create(model="any", messages=messages)).choices[0].message
    was_right, is_right = math_reward([first.content or "", second.content or ""], [row["answer"]] * 2)
    return {"score": is_right, "right_at_first": was_right}
