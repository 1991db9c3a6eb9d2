"""From prompts to scored rollouts: who samples what, the engine, and the stored records."""
