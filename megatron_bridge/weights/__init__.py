"""Weights on the move: from the source into shards, between ranks, and back out."""
