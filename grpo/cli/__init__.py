"""The commands, and all that takes over the process: its descriptors, its signals and its exit code."""
