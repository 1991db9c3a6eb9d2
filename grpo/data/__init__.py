"""Files and built-in tasks -> prompts as token ids, in an order that can be resumed."""
