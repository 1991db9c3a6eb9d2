"""The ranks, and their process groups."""
