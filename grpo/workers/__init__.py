"""The processes in which users' code runs: rewards, tools, environments and agents."""
