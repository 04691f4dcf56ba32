"""Writes what the verifier is given: the reference's code, the policy's clauses, and probes.

A strength probe has the reference's contract, and only calls the method. Dafny knows a callee by
its contract alone, so the probe verifies just if the reference's precondition implies the method's,
and under it the method's postcondition implies the reference's. `old` and frames need no more.

A vacuity probe is a copy of the method that also ensures `false`. It verifies only if the method
can never be called.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rl_lm.recipes.dafny.clauses import Clause
from rl_lm.recipes.dafny.programs import Method, Program, Specification
from rl_lm.recipes.dafny.tokens import Token, closing, one_line, outermost, tokenize

_STRENGTH, _VACUITY = "/*strength*/", "/*vacuity*/"


class Probed(NamedTuple):
  """A program's `source`, and the lines, counted from 1, that each hold one probe."""

  source: str
  strength: frozenset[int]
  vacuity: frozenset[int]


def probed(program: Program, specification: Specification, always: bool = False) -> Probed:
  """Leaves out the probes that a likeness to the reference settles, unless `always`."""
  after = {}
  for method in program.methods:
    given, wanted = (_contract(s[method.slot]) for s in (specification, program.specification))
    added, lost, lines = given - wanted, wanted - given, []
    assumes_more = any(kind == "requires" for kind, _ in added)
    if always or lost or any(kind != "ensures" for kind, _ in added):
      lines.append(_strength(program, method))
    if always or assumes_more:
      lines.append(_vacuity(program, method, specification))
    # A probe has its line to itself.
    following = program.code[method.end + 1 : method.end + 2]
    ending = "\n" * any(not token.before.startswith("\n") for token in following)
    after[method.end] = "".join(f"\n{line}" for line in lines) + ending
  source = program.text(specification, Clause.enclosed, after)
  numbered = list(enumerate(source.split("\n"), 1))
  strength, vacuity = (
    frozenset(number for number, line in numbered if line.startswith(mark))
    for mark in (_STRENGTH, _VACUITY)
  )
  return Probed(source, strength, vacuity)


def _contract(clauses: Sequence[Clause]) -> set[tuple[str, tuple[str, ...]]]:
  return {(clause.kind, clause.words) for clause in clauses if clause.kind != "decreases"}


def _strength(program: Program, method: Method) -> str:
  name, signature = program.code[method.name].text, program.code[method.name + 1 : method.body]
  wanted = [c.enclosed() for c in program.specification[method.slot] if c.kind != "decreases"]
  types, inputs, outputs = (", ".join(names) for names in _parameters(signature))
  call = f"{outputs and f'{outputs} := '}{name}{types and f'<{types}>'}({inputs});"
  return f"{_STRENGTH} method {name}'strength{one_line(signature)} {' '.join(wanted)} {{ {call} }}"


def _vacuity(program: Program, method: Method, specification: Specification) -> str:
  # Last, since the terms of the other postconditions may be what shows the contradiction.
  claimed = [*specification]
  claimed[method.slot] = [*specification[method.slot], Clause("ensures", (Token("false"),))]
  span = range(method.name + 1, method.end + 1)
  copy = one_line(tokenize(program.text(claimed, Clause.enclosed, span=span)))
  return f"{_VACUITY} method {program.code[method.name].text}'vacuity{copy}"


def _parameters(signature: Sequence[Token]) -> Iterator[list[str]]:
  """Yields the names of the type parameters, of the inputs and of the outputs."""
  places = list(outermost(signature))
  end = next((p for p in places if signature[p].text == ">"), -1)
  yield [signature[p].text for p in places if p < end and signature[p].is_word]
  openers = [p for p in places if p > end and signature[p].text == "("]
  lists = [signature[p + 1 : closing(signature, p)] for p in openers]
  for tokens in [*lists, (), ()][:2]:
    yield [tokens[p - 1].text for p in outermost(tokens) if tokens[p].text == ":"]
