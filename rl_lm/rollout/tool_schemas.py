"""Describes a typed Python function to a model, and checks the model's arguments for it."""

import enum
import functools
import inspect
import json
import operator
import types
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

from rl_lm.errors import UserError

_JSON_TYPES: Mapping[str, tuple[type, ...]] = {
  "string": (str,),
  "integer": (int,),
  "number": (int, float),
  "boolean": (bool,),
  "array": (list,),
  "object": (dict,),
}
_UNIONS = (Union, types.UnionType)


class BadCall(Exception):
  """The model's mistake, in words that it is shown."""


class Tool(NamedTuple):
  """A function, its JSON schema, and the types of its parameters."""

  function: Callable[..., Any]
  schema: Mapping[str, Any]
  annotations: Mapping[str, Any]

  def checked(self, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments to call with. It checks their types and those of a list's items."""
    known = self.schema["parameters"]["properties"]
    for name in self.schema["parameters"].get("required", ()):
      if name not in given:
        raise BadCall(f"The argument {name!r} is missing.")
    for name, value in given.items():
      if name not in known:
        raise BadCall(f"There is no argument {name!r}. The arguments are: {', '.join(known)}.")
      _check(name, value, known[name])
    return {name: _converted(x, self.annotations[name]) for name, x in given.items()}


def _check(name: str, value: Any, schema: Mapping[str, Any]) -> None:
  if value is None and schema.get("nullable"):
    return
  kinds = schema.get("type", [])
  kinds = [kinds] if isinstance(kinds, str) else kinds
  if kinds and not any(type(value) in _JSON_TYPES.get(kind, [type(value)]) for kind in kinds):
    raise BadCall(f"{name!r} must be of type {' or '.join(kinds)}.")
  if value not in schema.get("enum", [value]):
    raise BadCall(f"{name!r} must be one of {json.dumps(schema['enum'])}.")
  for place, item in enumerate(value if isinstance(value, list) else ()):
    _check(f"{name}[{place}]", item, schema.get("items", {}))


def _converted(value: Any, annotation: Any) -> Any:
  """Makes the enums and tuples that JSON lacks."""
  origin, inner = get_origin(annotation), get_args(annotation)
  if value is None:
    return None
  if isinstance(annotation, enum.EnumType):
    return annotation(value)
  if origin in _UNIONS and len(others := set(inner) - {types.NoneType}) == 1:
    return _converted(value, *others)
  if origin is list and inner:
    return [_converted(item, inner[0]) for item in value]
  return tuple(value) if origin is tuple else value


def described(function: Callable[..., Any]) -> Tool:
  """Also takes a method, a callable object or a partial, whose bound keywords the model lacks."""
  inner = function.func if isinstance(function, functools.partial) else function
  name, bound = getattr(inner, "__name__", type(inner).__name__), getattr(function, "keywords", {})
  try:
    shown = [
      p
      for p in inspect.signature(function, eval_str=True).parameters.values()
      if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in bound
    ]
    annotations = {p.name: p.annotation for p in shown}
    return Tool(function, _schema(name, inspect.getdoc(inner) or "", shown), annotations)
  except Exception as error:
    raise UserError(
      f"tools.functions: cannot describe {name}: {error}. A tool is a function with a type on "
      "each parameter."
    ) from error


def _schema(name: str, doc: str, parameters: list[inspect.Parameter]) -> dict[str, Any]:
  """transformers writes it, but insists on a docstring with `Args:`, so one may be made up."""
  from transformers.utils import DocstringParsingException, get_json_schema

  def stand_in() -> None: ...

  stand_in.__name__, stand_in.__doc__ = name, doc
  stand_in.__annotations__ = {
    p.name: _hint(p.annotation) for p in parameters if p.annotation is not p.empty
  }
  vars(stand_in)["__signature__"] = inspect.Signature(parameters)
  try:
    schema = get_json_schema(stand_in)["function"]
  except DocstringParsingException:
    stand_in.__doc__ = "-\n\nArgs:" + "".join(f"\n  {p.name}: -" for p in parameters)
    schema = get_json_schema(stand_in)["function"] | {"description": doc}
    for parameter in schema["parameters"]["properties"].values():
      del parameter["description"]
  return {key: schema[key] for key in ("name", "description", "parameters")}


def _hint(annotation: Any) -> Any:
  if isinstance(annotation, enum.EnumType):
    members: Any = annotation
    return Literal[tuple(member.value for member in members)]
  origin, inner = get_origin(annotation), get_args(annotation)
  if origin in _UNIONS:
    return functools.reduce(operator.or_, map(_hint, inner))
  return origin[_hint(inner[0])] if origin is list and inner else annotation
