"""The built-in tool."""

import ast
import json
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

_OPERATORS: Mapping[type, Callable[..., Fraction]] = {
  ast.Add: operator.add,
  ast.Sub: operator.sub,
  ast.Mult: operator.mul,
  ast.Div: operator.truediv,
  ast.UAdd: operator.pos,
  ast.USub: operator.neg,
}


def calculator(expression: str) -> str:
  """Works out + - * / and brackets."""
  value = _value(ast.parse(expression.strip(), mode="eval").body)
  return str(value) if value.denominator == 1 else f"{float(value):.12g}"


def with_call(row: Mapping[str, Any]) -> dict[str, Any]:
  """A row function for the built-in sums: `worked` hands one to the calculator, and answers."""
  call = {"name": "calculator", "arguments": {"expression": row["prompt"].removesuffix("=")}}
  return {**row, "worked": f"<tool_call>{json.dumps(call)}</tool_call>{row['answer']}"}


def _value(node: ast.expr) -> Fraction:
  """Exact, so that 0.1 * 30 is 3. There are no powers, as one could take for ever."""
  match node:
    case ast.Constant(int() | float() as number) if not isinstance(number, bool):
      return Fraction(str(number))
    case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
      return _OPERATORS[type(sign)](_value(left), _value(right))
    case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
      return _OPERATORS[type(sign)](_value(operand))
  raise ValueError("Use only numbers, + - * / and brackets.")
