"""A model and its layout as plain data. Nothing here imports torch, so a launch and `--plan` can ask at once."""
