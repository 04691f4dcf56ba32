"""Specified Dafny programs that chain methods of one input and one output, as DafnyComp's do."""

import itertools
import random
import string
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rl_lm.data.splits import split_of
from rl_lm.tasks.problem import Problem, shuffled


class _Template(NamedTuple):
  """A method from `x` to `y`, with the constants $a and $b.

  Attributes:
    body: Its statements, with the clauses of any loop.
    ensures: Its postconditions, which together fix `y`.
    value: `y` as an expression of $x.
    needs_natural: Whether it requires `x >= 0`.
    gives_natural: Whether `y >= 0` follows.
  """

  body: str
  ensures: tuple[str, ...]
  value: str
  needs_natural: bool = False
  gives_natural: bool = False


_TEMPLATES = (
  _Template(
    "y := x + $a; if y < $b { y := $b; }",
    ("y >= $b", "y == x + $a || y == $b", "y >= x + $a"),
    "if $x + $a < $b then $b else $x + $a",
    gives_natural=True,
  ),
  _Template(
    "y := x - $a; if y > $b { y := $b; }",
    ("y <= $b", "y == x - $a || y == $b", "y <= x - $a"),
    "if $x - $a > $b then $b else $x - $a",
  ),
  _Template(
    "if x < $a { y := $b; } else { y := x; }",
    ("x < $a ==> y == $b", "x >= $a ==> y == x"),
    "if $x < $a then $b else $x",
    gives_natural=True,
  ),
  _Template(
    "if x % $a == 0 { y := x / $a; } else { y := x + $b; }",
    ("x % $a == 0 ==> y == x / $a", "x % $a != 0 ==> y == x + $b"),
    "if $x % $a == 0 then $x / $a else $x + $b",
  ),
  _Template(
    "y := $b; var i := 0;\n  while i < x\n    invariant i <= x\n    invariant y == $b + $a * i\n"
    "  { y := y + $a; i := i + 1; }",
    ("y == $b + $a * x",),
    "$b + $a * $x",
    needs_natural=True,
    gives_natural=True,
  ),
  _Template(
    "y := x + $b;\n  while y >= $a\n    invariant y >= 0\n    invariant y % $a == (x + $b) % $a\n"
    "  { y := y - $a; }",
    ("y == (x + $b) % $a",),
    "($x + $b) % $a",
    needs_natural=True,
    gives_natural=True,
  ),
)
_METHODS = [(t, {"a": a, "b": b}) for t in _TEMPLATES for a in range(2, 10) for b in range(10)]


def chains(level: int, split: str, rng: random.Random) -> Iterator[Problem]:
  """Yields programs of `level` methods, and from level 2 one more that calls them in turn."""
  for index in shuffled(len(_METHODS) ** level, rng):
    chain = [_METHODS[index // len(_METHODS) ** place % len(_METHODS)] for place in range(level)]
    links = itertools.pairwise(chain)
    if all(first.gives_natural or not second.needs_natural for (first, _), (second, _) in links):
      program = _program(chain)
      if split_of(program) == split:
        yield Problem(program, program, {"program": program})


def _program(chain: Sequence[tuple[_Template, dict[str, int]]]) -> str:
  methods, calls, lets, value = [], [], [], "x"
  for place, (template, constants) in enumerate(chain):
    name, result = "FGHJK"[place], "y" if place == len(chain) - 1 else "stuv"[place]
    text = _method(name, template.needs_natural, template.ensures, template.body)
    methods.append(string.Template(text).substitute(constants))
    expression = string.Template(template.value).substitute(constants, x=value)
    calls.append(f"{'var ' * (result != 'y')}{result} := {name}({value});")
    lets.append(f"y == {expression}" if result == "y" else f"var {result} := {expression};")
    value = result
  if len(chain) > 1:
    methods.append(_method("Chain", chain[0][0].needs_natural, [" ".join(lets)], " ".join(calls)))
  return "\n".join(methods)


def _method(name: str, needs_natural: bool, ensures: Sequence[str], body: str) -> str:
  clauses = ["requires x >= 0"] * needs_natural + [f"ensures {clause}" for clause in ensures]
  lines = "".join(f"\n  {clause}" for clause in clauses)
  return f"method {name}(x: int) returns (y: int){lines}\n{{\n  {body}\n}}"
