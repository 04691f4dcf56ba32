"""Places a response on the ladder, from a cheat to a specification as strong as the reference."""

import enum
import re
from collections.abc import Sequence
from typing import NamedTuple

from rl_lm.recipes.dafny.batches import Report
from rl_lm.recipes.dafny.clauses import Cheat
from rl_lm.recipes.dafny.forms import Form
from rl_lm.recipes.dafny.probes import Probed, probed
from rl_lm.recipes.dafny.programs import Program, promises_anything
from rl_lm.recipes.dafny.tokens import Unreadable
from rl_lm.recipes.dafny.verifier import Verifier

_UNDECIDED = re.compile(r"(Error: )?(Verification|Timed out|Out of)")


class Rung(enum.IntEnum):
  """How far a response gets. Each from `VALID` up implies the one before."""

  REFUSED = 0
  MALFORMED = 1
  VALID = 2
  VERIFIED = 3
  STRONG = 4


class Grade(NamedTuple):
  """A `rung`, or None if Dafny does not work, and `why` it is no higher.

  `gave_up` says that a limit or a crash decided it.
  """

  rung: Rung | None
  why: str = ""
  gave_up: bool = False


def grade(verifier: Verifier, form: Form, responses: Sequence[tuple[Program, str]]) -> list[Grade]:
  """Grades responses, each after its reference. What the guards refuse never reaches Dafny."""
  return _settled(verifier, [_prepared(form, *pair) for pair in responses])


def grade_references(verifier: Verifier, programs: Sequence[Program]) -> list[Grade]:
  """Tries every probe on them too, as one that did not type-check would fail a good response."""
  return _settled(verifier, [probed(p, p.specification, always=True) for p in programs])


def _prepared(form: Form, program: Program, response: str) -> Probed | Grade:
  try:
    specification = form.read(program, response)
  except Cheat as cheat:
    return Grade(Rung.REFUSED, str(cheat))
  except Unreadable as fault:
    return Grade(Rung.MALFORMED, str(fault))
  if not promises_anything(specification):
    return Grade(Rung.REFUSED, "no postcondition that says anything")
  return probed(program, specification)


def _settled(verifier: Verifier, items: Sequence[Probed | Grade]) -> list[Grade]:
  reports = iter(verifier([item.source for item in items if isinstance(item, Probed)]))
  return [_graded(item, next(reports)) if isinstance(item, Probed) else item for item in items]


def _graded(program: Probed, report: Report) -> Grade:
  if report.crash:
    return Grade(None, report.crash)
  failed, lines = {line for line, _ in report.faults}, ["", *program.source.split("\n")]
  undecided = {line for line, text in report.faults if not line or _UNDECIDED.match(text)}
  if report.valid and program.vacuity - failed:
    return Grade(Rung.REFUSED, "a precondition that nothing meets")
  own = failed - program.strength - program.vacuity
  if own or not report.valid:
    shown = (fault for fault in report.faults if fault[0] in (own or failed))
    why = "\n".join(f"{text}\n  {''.join(lines[line : line + 1]).strip()}" for line, text in shown)
    return Grade(Rung.VALID if report.valid else Rung.MALFORMED, why, bool(own & undecided))
  if not program.strength & failed:  # Its precondition then holds wherever the reference's does.
    return Grade(Rung.STRONG)
  if program.vacuity & undecided:
    return Grade(Rung.VALID, "Its precondition may be false.", gave_up=True)
  why = "It assumes more than the reference, or promises less."
  return Grade(Rung.VERIFIED, why, bool(program.strength & undecided))
