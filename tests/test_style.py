"""The rules of CONTRIBUTING.md that ruff does not know."""

import ast
from collections import Counter

from ranks import ROOT

FILES = [file for package in ("grpo", "megatron_bridge") for file in (ROOT / package).rglob("*.py")]
NODES = [node for file in FILES for node in ast.walk(ast.parse(file.read_text()))]


def per_thousand_lines(nodes):
    return 1000 * len(nodes) / sum(bool(line.strip()) for file in FILES for line in file.read_text().splitlines())


def test_one_thing_a_line(record_property):
    assignments = [node for node in NODES if isinstance(node, ast.Assign)]
    several_at_once = [
        node for node in assignments if isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple)
    ]
    conditionals = [node for node in NODES if isinstance(node, ast.IfExp)]
    record_property("rates", (per_thousand_lines(several_at_once), per_thousand_lines(conditionals)))
    assert per_thousand_lines(several_at_once) <= 3
    assert per_thousand_lines(conditionals) <= 20


def repeated(names):
    return [name for name, count in Counter(name.strip("_").removesuffix("s") for name in names).items() if count > 1]


def test_no_two_classes_or_modules_share_a_name():
    assert repeated(node.name for node in NODES if isinstance(node, ast.ClassDef)) == []
    assert repeated(file.stem for file in FILES if file.stem != "__init__") == []
