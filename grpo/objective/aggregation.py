"""How the losses of an update's tokens become one number."""

from grpo.config.parts import BatchingConfig


def token_weights(loss_tokens: list[int], config: BatchingConfig) -> list[float]:
    """What one token of each episode counts for, given how many loss tokens each episode of the update has."""
    episodes = len(loss_tokens)
    if config.aggregation == "token":  # DAPO: the mean over all tokens
        return [1 / sum(loss_tokens)] * episodes
    if config.aggregation == "sequence":  # GRPO: the mean of the episodes' means
        return [1 / (episodes * tokens) for tokens in loss_tokens]
    return [1 / (episodes * config.max_new_tokens)] * episodes  # Dr. GRPO
