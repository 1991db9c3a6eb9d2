"""Keeping tokens and passwords out of the files that a run writes, since people share those."""

import re
from collections.abc import Mapping
from typing import Any

MASK = "<secret>"
# The settings that are handed to a library as they are, and so may hold its credentials.
LIBRARY_KEYS = ("vllm_args", "megatron_args")

_SECRET_NAME = (
    r"token|key|(?:hf|access|auth|api|bearer|session|private|security)[-_]?token|(?:api|access|secret|private)[-_]?key"
    r"|secret|password|passwd|credentials?|authorization|signature|sig"
)
_SECRET_KEY = re.compile(rf"{_SECRET_NAME}|.*[-_](?!token$|key$|sig$)(?:{_SECRET_NAME})", re.IGNORECASE)
_SECRETS_IN_TEXT = re.compile(
    r"(?P<login>(?<=://)[^\s/?#@'\"]{1,1000}(?=@))"  # https://user:password@host
    rf"|(?P<name>[?&](?:[\w-]{{1,40}}[-_])?(?:{_SECRET_NAME})=)[^\s&#'\"]+"  # https://host/?api_key=...
    r"|(?P<entry>(?:api[-_]?key|secret|password|(?:hf|access|auth)[-_]token)['\"]: ['\"])[^'\"]+"  # a printed dict
    r"|(?P<scheme>\bBearer )[\w.~+/=-]{12,}"
    r"|\b(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,})",  # the forms of Hugging Face's tokens and OpenAI's keys
    re.IGNORECASE,
)


def without_secrets(value: Any) -> Any:
    """Returns a text, or a setting's value, with each secret replaced by MASK."""
    if isinstance(value, str):
        return _SECRETS_IN_TEXT.sub(
            lambda match: (match["name"] or match["entry"] or match["scheme"] or "") + MASK, value
        )
    if isinstance(value, Mapping):
        return {key: MASK if _is_secret(key, member) else without_secrets(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(member) for member in value]
    return value


def _is_secret(key: Any, value: Any) -> bool:
    is_a_switch = value is None or isinstance(value, bool)  # as in hf_token: true
    return not is_a_switch and _SECRET_KEY.fullmatch(str(key)[-100:]) is not None


def as_recorded(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings for config.yaml and checkpoints. Prompts stay whole, since a resume needs them."""
    return {key: without_secrets(value) if key in LIBRARY_KEYS else value for key, value in settings.items()}


def masked_arguments(settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Returns the library arguments that lost a secret when they were recorded, each as its setting and its name."""
    masked = []
    for key in LIBRARY_KEYS:
        if isinstance(arguments := settings.get(key), Mapping):
            masked += [(key, name) for name, value in arguments.items() if MASK in str(value)]
    return masked
