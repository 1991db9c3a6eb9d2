"""Checkpoints in torch.distributed.checkpoint's format, free of the layout. See docs/checkpoints.md."""
