"""Checks many programs in one call of Dafny, and tells whose each message is.

A program counts as verified only if the call's exit status and closing line account for every
fault that was printed. Dafny 2.3 also closes with "0 errors" when its solver has died.
"""

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rl_lm.recipes.dafny.clauses import DECLARATIONS
from rl_lm.recipes.dafny.command import Dafny, Output
from rl_lm.recipes.dafny.tokens import texts, tokenize

_PLACE = r"^(?:[^(\n]*/)?p(\d+)\.dfy\((\d+),-?\d+\): "
_FAULT = re.compile(rf"{_PLACE}((?:Error|Verification|Timed out|Out of).*)", re.MULTILINE)
# To Dafny, a loop or `forall` statement with no body is an assumption that is worth a warning.
_UNPROVED = re.compile(rf"{_PLACE}(Warning.*has no body.*)", re.MULTILINE)
_REFUSED = re.compile(r"^\d+ (parse|resolution/type) errors? detected", re.MULTILINE)
_SUMMARY = re.compile(r"^Dafny program verifier finished with \d+ verified, (.*)", re.MULTILINE)
# Debian's Z3 is newer than its Dafny, and complains harmlessly of one parameter.
_BROKEN = re.compile(r"Prover error(?!.*unknown parameter)|Fatal Error|internal error|Unhandled")
_NOISE = re.compile(
  r"^(  \S+ \(.*|Legal parameters.*|.*unknown parameter.*|  at .*)\n", re.MULTILINE
)
_OTHER_DECLARATIONS = (DECLARATIONS | {"colemma", "copredicate"}) - {"method"}
_BUILT_IN_MEMBERS = {"Length", "Keys", "Values", "Items", "Floor"}  # They must not be renamed.
_FAILED_PROOFS = 4  # The exit status.
_SECONDS_PER_PROGRAM = 2


class Report(NamedTuple):
  """What Dafny made of one program.

  Attributes:
    valid: Whether it parses and type-checks.
    faults: Each message, after its line. Line 0 stands for the whole program.
    crash: If Dafny itself failed, the end of what it printed. The rest then means nothing.
  """

  valid: bool
  faults: Sequence[tuple[int, str]] = ()
  crash: str = ""


@dataclasses.dataclass(frozen=True)
class Checker:
  """Has Dafny check programs, with `seconds` for each proof and `megabytes` for each process."""

  dafny: Dafny
  seconds: int
  megabytes: int

  def __call__(self, sources: Sequence[str]) -> list[Report]:
    """Each source is as `Program.text` writes it: its brackets pair up, and no line is blank."""
    reports = self._check(dict(enumerate(sources)))
    return [reports[number] for number in range(len(sources))]

  def _check(self, sources: Mapping[int, str]) -> dict[int, Report]:
    if not sources:
      return {}
    output = self._call(self.dafny.verify_options(self.seconds), sources)
    faults = _faults(output.text)
    if faults and output.status and (refused := _REFUSED.search(output.text)):
      if refused[1] == "parse" and self.dafny.is_legacy and len(sources) > 1:
        # It stopped at the first such file. This way it parses them all, and does no more.
        options = ["/compile:0", "/noIncludes", "/verifySeparately", "/noResolve"]
        faults |= _faults(self._call(options, sources).text)
      rest = {number: source for number, source in sources.items() if number not in faults}
      if len(rest) < len(sources):
        return {number: Report(False, found) for number, found in faults.items()} | self._check(
          rest
        )
    elif _adds_up(output, faults):
      unproved = _faults(output.text, _UNPROVED)
      return {n: Report(True, (*faults.get(n, ()), *unproved.get(n, ()))) for n in sources}
    if len(items := list(sources.items())) > 1:
      # A crash is quick, but halving would wait out a hang again and again.
      size = 1 if output.status is None else math.ceil(len(items) / 2)
      parts = (self._check(dict(items[at : at + size])) for at in range(0, len(items), size))
      return {number: report for part in parts for number, report in part.items()}
    if output.status is None:
      return {items[0][0]: Report(False, [(0, "It passed the limit on time or on output.")])}
    said = _NOISE.sub("", output.text).strip()[-400:]
    return {items[0][0]: Report(False, crash=f"Dafny ended with status {output.status}: {said}")}

  def _call(self, options: Sequence[str], sources: Mapping[int, str]) -> Output:
    files = {f"p{number}.dfy": _set_apart(source, number) for number, source in sources.items()}
    seconds = 2 * self.seconds + _SECONDS_PER_PROGRAM * (len(sources) - 1)
    return self.dafny.call(options, files, seconds, self.megabytes)


def _set_apart(source: str, number: int) -> str:
  """Keeps a program's names and axioms from the others, and each of its lines where it is.

  A module does that, but has the solver started anew. Methods add no axioms, so a program that has
  nothing else needs only names of its own.
  """
  tokens = tokenize(source)
  names = [after for token, after in itertools.pairwise(tokens) if token.text == "method"]
  plain = all(name.is_word and name.text not in _BUILT_IN_MEMBERS for name in names)
  if not (plain and _OTHER_DECLARATIONS.isdisjoint(texts(tokens))):
    return f"module P{number} {{ {source}\n}}\n"
  own = set(texts(names))
  return "".join(
    f"{before}{text}'p{number}" if text in own else before + text for text, before in tokens
  )


def _faults(text: str, pattern: re.Pattern[str] = _FAULT) -> dict[int, list[tuple[int, str]]]:
  faults = collections.defaultdict(list)
  for number, line, message in pattern.findall(text):
    faults[int(number)].append((int(line), message.strip()))
  return dict(faults)


def _adds_up(output: Output, faults: Mapping[int, Sequence[tuple[int, str]]]) -> bool:
  if not (summary := _SUMMARY.search(output.text)) or _BROKEN.search(output.text):
    return False
  counted = sum(map(int, re.findall(r"\d+", summary[1])))
  # "Timed out on" only adds detail to a fault that has a line already.
  printed = sum(not m.startswith("Timed out") for found in faults.values() for _, m in found)
  return output.status == _FAILED_PROOFS * bool(faults) and printed >= counted >= bool(faults)
