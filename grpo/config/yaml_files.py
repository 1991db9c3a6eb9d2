"""Config files and shipped recipes. Flags win over the file, and the file over the recipe."""

import logging
import re
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from grpo.config.schema import SECTION_OF, flag
from grpo.config.secrets import masked_arguments
from megatron_bridge.errors import UserError, did_you_mean, shown

log = logging.getLogger(__name__)

RECIPES = {
    file.name.removesuffix(".yaml"): file
    for file in sorted(resources.files("grpo.config.recipes").iterdir(), key=lambda file: file.name)
    if file.name.endswith(".yaml")
}
LARGEST_FILE = 1 << 20  # bytes
MOST_VALUES = 100_000  # with aliases spelt out
DEEPEST_NESTING = 32
SECTIONS_OF_OTHER_TRAINERS = ("actor_rollout_ref", "algorithm", "trainer", "grpo", "policy", "loss_fn", "defaults")


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, and reads 1e-5 as a number and 3:55:00 or 007 as they are written."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            name = str(key.value).replace("-", "_")
            if name in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        octal = node.value.startswith("0") and node.value[1:].isdigit()
        return str(node.value) if ":" in node.value or octal else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?[\d.]*\d[eE][-+]?\d+$"), list("-+.0123456789")
)


def _check_size(text: str | bytes, name: str) -> None:
    """From the parser's events, so before anything is built."""
    values = 0
    size_of_anchor: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []  # each with its anchor, and the values before it
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            is_inside_itself = any(anchor == event.anchor for anchor, _ in open_collections)
            values += MOST_VALUES if is_inside_itself else size_of_anchor.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_collections.pop()
            size_of_anchor[anchor] = values - before
        values += 1
        if values > MOST_VALUES or len(open_collections) > DEEPEST_NESTING:
            limits = f"{MOST_VALUES:,} values, with its aliases spelt out, or is nested over {DEEPEST_NESTING} deep"
            raise UserError(f"{name} has over {limits}. Simplify it.")


def parse_yaml(text: str | bytes, name: str) -> dict[str, Any]:
    if len(text) > LARGEST_FILE:
        raise UserError(f"{name} is larger than the limit of {LARGEST_FILE >> 20} MiB. Check that it is the config.")
    try:
        _check_size(text, name)
        values = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{name}, line {line}: {error.problem}. It must be YAML, with `key: value` lines.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(
            f"{name} can't be read ({str(error).splitlines()[0]:.200}). Save it as YAML, in UTF-8."
        ) from error
    if not isinstance(values, dict | None):
        raise UserError(f"{name} must hold `key: value` pairs, not {shown(values)}.")
    return values or {}


def _keys_checked(values: dict[str, Any], name: str) -> dict[str, Any]:
    values = {str(key).replace("-", "_"): value for key, value in values.items()}
    for key, value in values.items():
        if key in SECTIONS_OF_OTHER_TRAINERS and isinstance(value, dict | list):
            raise UserError(
                f"{name} has a section '{key}', as a config of verl or NeMo RL does. Here, each key is a flag's name: "
                "docs/migrating.md gives the flag for each of their settings."
            )
    for key in values:
        if key not in SECTION_OF and key != "recipe":
            raise UserError(
                f"Unknown key {shown(key)} in {name}.{did_you_mean(key.lower(), SECTION_OF)} "
                "See --help, or docs/migrating.md for the settings of TRL, verl and NeMo RL."
            )
    return values


def read_config_file(path: str | Path) -> dict[str, Any]:
    try:
        with open(path, "rb") as stream:
            values = _keys_checked(parse_yaml(stream.read(LARGEST_FILE + 1), str(path)), str(path))
    except OSError as error:
        raise UserError(f"The config file {path} can't be read ({error.strerror}). Check the path.") from error
    return without_masked_arguments(values, str(path))


def without_masked_arguments(values: dict[str, Any], name: str) -> dict[str, Any]:
    """A run records no secret, so the argument that held one can't be taken from its settings."""
    for key, argument in masked_arguments(values):
        log.info(
            "%s has no secrets, so %s is left out. To have it, give the whole of %s again.", name, argument, flag(key)
        )
        values = values | {key: {other: value for other, value in values[key].items() if other != argument}}
    return values


def read_recipe(name: str) -> dict[str, Any]:
    if name not in RECIPES:
        raise UserError(f"There is no recipe '{name}'.{did_you_mean(name, RECIPES)} There are: {', '.join(RECIPES)}.")
    return _keys_checked(parse_yaml(RECIPES[name].read_bytes(), name), name)


def given_values(flags: dict[str, Any]) -> dict[str, Any]:
    """The values that were given anywhere, by key."""
    file = read_config_file(flags["config"]) if flags.get("config") else {}
    recipe = flags.get("recipe") or file.get("recipe")
    values = overlaid(overlaid(read_recipe(str(recipe)) if recipe else {}, file), flags)
    return {key: value for key, value in values.items() if key in SECTION_OF}


def overlaid(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """--steps and --epochs say the same thing, so either one above replaces both below."""
    if above.get("steps") is not None or above.get("epochs") is not None:
        below = below | {"steps": None, "epochs": None}
    return below | above
