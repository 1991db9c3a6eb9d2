"""Cutting a unit off a quantity, and nothing else."""

import re
from typing import NamedTuple

from grpo.rewards.notation import TEXT

FUNCTIONS = "(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|sqrt|pi|inf|infty|infinity|abs"
# Words after a number that change what it means.
_NO_UNIT = re.compile(
    rf"\b(?:(?!sec\b)(?:{FUNCTIONS})|or|and|not|no|plus|minus|times .|over|squared|cubed|factorial|dozen|root|than"
    r"|least|most|half|halves|thirds?|fourths?|fifths?|tenths?|hundredths?|is|if|but|maybe|wrong|incorrect)\b"
)
_SPELLINGS = [
    "m meter metre", "cm centimeter centimetre", "mm millimeter millimetre", "km kilometer kilometre",
    "in inch inche", "ft foot feet", "yd yard", "mi mile", "g gram", "kg kilogram", "lb pound", "oz ounce",
    "s sec second", "min minute", "h hr hour", "day", "week", "month", "year", "L l liter litre", "mL ml milliliter",
    "dollar", "cent", "a.m am", "p.m pm", "N newton", "J joule", "W watt", "V volt", "K kelvin", "mph", "Hz", "eV",
]  # fmt: skip
_KNOWN: dict[str, str] = {}
for _spellings in _SPELLINGS:
    _KNOWN.update(dict.fromkeys(_spellings.split(), _spellings))

_POWER = r"(?:\^\{?-?\d\}?)?"
_WORD = rf"(?:[A-Za-z][A-Za-z'.]*[A-Za-z]|[msghLNJWVK](?! [a-zA-Z]\b)){_POWER}"
_AFTER_A_QUANTITY = [
    re.compile(rf"(?<=[\w}})!%]) ?((?:(?:\\mu ?)?(?:{TEXT.pattern}|\\Omega){_POWER} ?(?:/|\\cdot)? ?)+)\Z"),
    re.compile(rf"(?<=[\d}})!%i]) ({_WORD}(?:[ /]+{_WORD}){{0,3}})\Z"),
    re.compile(rf"(?<=\d)((?:[ck]m|mm|kg|ft|lbs?|oz|m[lL]|mph|min){_POWER})\Z"),
]


class Quantity(NamedTuple):
    latex: str
    unit: str = ""  # only one of those that we know; others are dropped


def with_unit_apart(latex: str) -> Quantity:
    for pattern in _AFTER_A_QUANTITY:
        if match := pattern.search(latex):
            words = TEXT.sub(r"\1", match[1]).strip()
            unit = _known(words)
            is_written_as_text = "\\" in match[1]
            if not _NO_UNIT.search(words) and (is_written_as_text or _is_more_than_variables(words)):
                return Quantity(latex[: match.start()].strip(), unit)
    return Quantity(latex)


def _known(words: str) -> str:
    return _KNOWN.get(words) or _KNOWN.get(words.lower().rstrip(".").removesuffix("s"), "")


def _is_more_than_variables(words: str) -> bool:
    """Unlike "xy", "abc" or "mgh"."""
    first = re.split(r"[ /^]", words)[0]
    if _known(first) or len(first) > 3 or first == "sq":
        return True
    return len(first) == 3 and first not in "abcde" and bool(re.search("[aeiou]", first))
