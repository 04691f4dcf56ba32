"""Has a model make Python into specified Dafny, and repair that from the verifier's messages."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.config import options_of
from rl_lm.errors import RunError, UserError
from rl_lm.recipes.dafny.forms import code_in
from rl_lm.recipes.dafny.grading import Rung, grade_references
from rl_lm.recipes.dafny.programs import Program, read_program
from rl_lm.recipes.dafny.tokens import Unreadable
from rl_lm.recipes.dafny.verifier import Verifier
from rl_lm.recipes.teachers import IDENTITY, check_ready, teacher_in, unload
from rl_lm.rewards.judges import Failure, Judge, quoted
from rl_lm.training.progress import progress_bar

SECTION = "translator"
TRANSLATE = "Translate the Python into Dafny methods, with no specifications yet."
SPECIFY_MAIN = "Give the main method its weakest precondition and its strongest postcondition."
SPECIFY_REST = "Specify the other methods likewise, and give every loop its invariants."
REPAIR = "The verifier refuses the program. Repair it, and keep its specification strong."
_RULES = (
  "Use no assume, no axiom and no method without a body. Reply with the whole program, in one "
  "fenced block."
)
_PART = 32
_LONGEST_REPLY = 4096
_LONGEST_MESSAGES = 2000


class Translator:
  """Asks the model of the section `translator`. The verifier's cache keeps what comes of it."""

  def __init__(self, config: ConfigDict, verifier: Verifier, rounds: int) -> None:
    self._config, self._verifier, self._rounds = config, verifier, rounds
    self._longest = min(_LONGEST_REPLY, 2 * config.rollout.max_new_tokens)

  def __call__(self, programs: Sequence[str]) -> dict[str, str]:
    """Returns the verified Dafny for each Python program, or "" if the rounds ran out."""
    who = [options_of(self._config, SECTION).get(name) for name in IDENTITY]
    cache = self._verifier.cache
    keys = {p: self._verifier.key(who, self._rounds, self._longest, p) for p in programs}
    found = {p: kept for p, key in keys.items() if isinstance(kept := cache.get(key), str)}
    missing = [program for program in programs if program not in found]
    with progress_bar("translating", len(programs), len(found), transient=not missing) as bar:
      for start in range(0, len(missing), _PART):
        with hosts.alone():
          part = self._translate(missing[start : start + _PART])
        for python, dafny in part.items():
          cache.put(keys[python], dafny)
        found |= part
        bar.update(len(part))
    if "_judge" in vars(self):
      unload(self._judge)
    return found

  @functools.cached_property
  def _judge(self) -> Judge:
    judge = teacher_in(self._config, SECTION, "generate")
    check_ready(judge)
    return judge

  def _translate(self, programs: Sequence[str]) -> dict[str, str]:
    failures: list[Failure] = []
    drafts = self._ask(TRANSLATE, {python: {} for python in programs}, 0, failures)
    for request in (SPECIFY_MAIN, SPECIFY_REST):
      drafts = self._ask(request, {p: {"dafny": d} for p, d in drafts.items()}, 0, failures)
    verified = dict.fromkeys(programs, "")
    for repairs in range(self._rounds + 1):
      faults = self._faults(drafts)
      verified |= {python: draft for python, draft in drafts.items() if python not in faults}
      if not faults or repairs == self._rounds:
        break
      shown = {p: {"dafny": drafts[p], "messages": why} for p, why in faults.items()}
      drafts = self._ask(REPAIR, shown, repairs + 1, failures)
    # Most fail in an outage. Nothing of the part is then kept, so the next run asks again.
    if len(failures) > max(1, len(programs) // 2):
      raise UserError(
        f"The translator failed on {len(failures)} of {len(programs)} programs: "
        f"{failures[0].cause}\nMend that, and the same command goes on."
      )
    return verified

  def _ask(
    self, request: str, shown: Mapping[str, Mapping[str, str]], turn: int, failures: list[Failure]
  ) -> dict[str, str]:
    """Repairs are sampled, or a draft that came back unchanged would do so in every round."""
    ending = f"{request} Write for Dafny {self._verifier.checker.dafny.version}. {_RULES}"
    chats = [
      [{"role": "user", "content": f"{quoted({'python': python, **more})}\n\n{ending}"}]
      for python, more in shown.items()
    ]
    options: dict[str, Any] = dict(max_new_tokens=self._longest, temperature=0.7 * bool(turn))
    replies = self._judge.generate(chats, seeds=[(turn,)] * len(chats), **options) if chats else []
    failures += [reply for reply in replies if isinstance(reply, Failure)]
    answered = zip(shown, replies, strict=True)
    return {python: code_in(r.text) for python, r in answered if not isinstance(r, Failure)}

  def _faults(self, drafts: Mapping[str, str]) -> dict[str, str]:
    faults: dict[str, str] = {}
    programs: dict[str, Program] = {}
    for python, draft in drafts.items():
      try:
        programs[python] = read_program(draft)
      except Unreadable as fault:
        faults[python] = f"It has {fault}."
    grades = [*zip(programs, grade_references(self._verifier, [*programs.values()]), strict=True)]
    if broken := [g.why for _, g in grades if g.rung is None]:
      raise RunError(f"Dafny has stopped working. {broken[0]}")
    failed = {python: g.why for python, g in grades if g.rung != Rung.STRONG}
    return faults | {python: why[:_LONGEST_MESSAGES] for python, why in failed.items()}
