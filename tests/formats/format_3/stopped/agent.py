async def ask_twice(row, chat):
    messages = list(row["prompt"])
    messages += [await chat(messages), {"role": "user", "content": "More"}]
    return len((await chat(messages))["content"]) / 8
