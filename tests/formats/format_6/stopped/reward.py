def letters(completions, answer):
    pairs = zip(completions, answer, strict=True)
    return [sum(map(str.islower, text)) / 8 + text.count(letter) for text, letter in pairs]
