"""All that is around the algorithm: the folder, checkpoints, progress and stopping."""
