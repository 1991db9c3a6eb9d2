"""What vLLM's CPU build needs beside."""
