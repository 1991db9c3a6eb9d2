"""Episodes: what an agent says to the model, turn by turn, and the worker processes that run agents and tools."""
