"""The command line, made from the settings' schema.

This is argparse and not a settings library, since none of those parses the released flags as they are.
pydantic-settings cuts `--stop "a,b"` in two, tyro keeps only the last of a repeated `--stop`, jsonargparse refuses
`--stop a b`, and none of them has `--no-offload` for a setting that is true, false or left open.
"""

import argparse
import typing
from collections.abc import Collection
from typing import Any, Literal, NoReturn

from pydantic.fields import FieldInfo

from grpo.config.schema import SECTION_OF, SECTIONS, flag
from grpo.config.yaml_files import RECIPES, parse_yaml
from megatron_bridge.errors import UserError, did_you_mean

# What most runs set, in the order in which --help shows it. A command's own flags follow these.
COMMON_FLAGS = (
    "--model",
    "--data",
    "--reward",
    "--output",
    "--steps",
    "--lr",
    "--prompts-per-step",
    "--group-size",
    "--max-new-tokens",
    "--system-prompt",
    "--eval-data",
    "--eval-every",
    "--tools",
    "--config",
    "--recipe",
    "--preview",
    "--plan",
)


class Parser(argparse.ArgumentParser):
    """Mistakes become UserErrors, and an unknown flag is met with the nearest known one."""

    def __init__(self, description: str, usage: str | None = None) -> None:
        super().__init__(description=description, usage=usage, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]:.300}. See --help.")

    def flags_by_section(self) -> dict[str, list[argparse.Action]]:
        """Each flag once: the common ones, the settings' sections, and then the command's own sections."""
        positionals, ungrouped, *groups = self._action_groups
        known = self._option_string_actions
        common = [*positionals._group_actions, *(known[name] for name in COMMON_FLAGS if name in known)]
        common += [action for action in ungrouped._group_actions if action not in common]
        common.sort(key=lambda action: action.dest == "help")

        sections = {"Common flags": common}
        of_settings = {section.__doc__ for section in SECTIONS.values()}
        for group in sorted(groups, key=lambda group: group.title not in of_settings):
            if others := [action for action in group._group_actions if action not in common]:
                sections[str(group.title)] = others
        return sections

    def format_help(self) -> str:
        formatter = self._get_formatter()
        formatter.add_usage(self.usage, self._actions, self._mutually_exclusive_groups)
        formatter.add_text(self.description)
        for title, actions in self.flags_by_section().items():
            formatter.start_section(title)
            formatter.add_arguments(actions)
            formatter.end_section()
        return formatter.format_help()

    def read(self, argv: list[str] | None) -> dict[str, Any]:
        values, unknown = self.parse_known_args(argv)
        if unknown and unknown[0].startswith("-"):
            typed = unknown[0].split("=")[0]
            known = (name.lstrip("-") for name in self._option_string_actions)
            hint = did_you_mean(typed.lstrip("-").replace("_", "-"), known, "--")
            raise UserError(f"Unknown flag {typed}.{hint} See --help.")
        if unknown:
            raise UserError(f"'{unknown[0]}' belongs to no flag. Put quotes around a value that has spaces.")
        return vars(values)

    def add_settings(self, keys: Collection[str] = SECTION_OF.keys()) -> None:
        self.add_argument("--config", metavar="FILE", help="A YAML file whose keys are the flags' names.")
        self.add_argument("--recipe", metavar="NAME", help=f"A shipped config: {', '.join(RECIPES)}.")
        for section in SECTIONS.values():
            group = self.add_argument_group(section.__doc__)
            for key, setting in section.model_fields.items():
                if key in keys:
                    group.add_argument(flag(key), default=argparse.SUPPRESS, help=_help(setting), **_form(key, setting))


def _form(key: str, setting: FieldInfo) -> dict[str, Any]:
    """How argparse is to read it. Values stay text, which pydantic converts."""
    kinds = (setting.annotation, *typing.get_args(setting.annotation))
    if bool in kinds:
        return {"action": argparse.BooleanOptionalAction}
    if isinstance(setting.default, dict):
        return {"metavar": "MAP", "type": lambda text: parse_yaml(text, flag(key))}
    choices: list[str] = []
    for kind in kinds:
        if typing.get_origin(kind) is Literal:
            choices += typing.get_args(kind)
    form: dict[str, Any] = {"metavar": "|".join(choices) or key.split("_")[-1].upper()}
    if _holds_numbers(setting.annotation):
        form["metavar"] = "N"
    if isinstance(setting.default, tuple):
        form |= {"nargs": "+", "action": "extend"}
    return form


def _holds_numbers(annotation: Any) -> bool:
    return annotation in (int, float) or any(map(_holds_numbers, typing.get_args(annotation)))


def _help(setting: FieldInfo) -> str:
    default = setting.default
    if default and isinstance(default, tuple):
        default = default[0]
    text = str(setting.description)
    if default is not None and default is not False and default not in ("", (), {}):
        text += f" Default: {default}."
    return text.replace("%", "%%")
