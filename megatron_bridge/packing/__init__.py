"""Sequences of any length -> micro-batches of rows, in which what they have in common stands once."""
