"""The one way by which settings, their changes and error messages reach the page, which people pass on."""

from typing import Any

from grpo.config.secrets import without_secrets
from grpo.report.page_budget import excerpt


def shareable_text(value: Any, characters: int) -> str:
    """Returns a setting's value or an error message as the page shows it. Callers pass it whole, and uncut."""
    return excerpt(without_secrets(value), characters)
