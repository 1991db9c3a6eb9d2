"""A tool, for --tools examples/calculator.py:calculate. The model sees its name, type hints and docstring."""

import ast
import operator
from collections.abc import Callable
from typing import Any

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
}


def calculate(expression: str) -> float:
    """Do arithmetic.

    Args:
        expression: Such as 2 * 3.
    """
    # The model wrote the expression, so it is never given to eval. An error raised here is shown to the model.
    return _value_of(ast.parse(expression.strip(), mode="eval").body)


def _value_of(node: ast.expr) -> float:
    match node:
        case ast.Constant(value=int(number) | float(number)):
            return number
        case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
            value: float = OPERATORS[type(op)](_value_of(operand))
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            value = OPERATORS[type(op)](_value_of(left), _value_of(right))
        case _:
            raise ValueError("Use only numbers, brackets and + - * /.")
    return value
