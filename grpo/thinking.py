"""The tags between which models think."""

import re

_NAMES = "think|thinking|reasoning|seed:think"
OPENS_THINKING = re.compile(rf"<(?:{_NAMES})>|\[THINK\]")
CLOSES_THINKING = re.compile(rf"</(?:{_NAMES})>|\[/THINK\]")
