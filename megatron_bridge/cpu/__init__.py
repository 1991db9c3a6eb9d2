"""What exists only because there is no GPU."""
