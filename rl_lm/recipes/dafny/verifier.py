"""The verifier that rewards and curation share: a cache, and workers that take batches."""

import functools
import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from absl import logging
from ml_collections import ConfigDict

from rl_lm import sandbox
from rl_lm.config import options_of
from rl_lm.errors import UserError
from rl_lm.options import check_at_least, check_options
from rl_lm.recipes.dafny.batches import Checker, Report
from rl_lm.recipes.dafny.command import installed
from rl_lm.rewards.judges.cache import Cache, fingerprint
from rl_lm.rewards.timeouts import in_background

DEFAULTS: dict[str, Any] = {"seconds": 30, "megabytes": 4096, "workers": 0, "cache": ""}
_BATCH = range(8, 65)  # A smaller one would not be worth a start of its own.
_LINGER_SECONDS = 0.1  # For the other groups of a step to arrive.
_REMEMBERED = 100_000
_TRIALS = [f"method M() returns (y: int) ensures y == 1 {{ y := {y}; }}" for y in (1, 2)]


class Verifier:
  """Checks programs for any thread. Those that wait at the same time share a call of Dafny.

  Args:
    seconds: For one proof.
    megabytes: For Dafny, and again for its solver.
    workers: How many calls run at once; 0 means one for each core.
    cache: A folder for the reports, or `none`.
  """

  def __init__(self, seconds: int, megabytes: int, workers: int, cache: str) -> None:
    self.checker = Checker(installed(), seconds, megabytes)
    self.cache = Cache(cache, "dafny")
    self._workers, self._working = workers or sandbox.cores(), 0
    self._lock = threading.Lock()
    self._reports: dict[str, Future[Report]] = {}
    self._waiting: list[tuple[str, Future[Report]]] = []

  def check_ready(self) -> None:
    """Tries a right and a wrong proof, so that no reward rests on output that is misread."""
    if fault := sandbox.fault(proc=True):
      logging.warning("Dafny checks the model's text with no sandbox, as %s.", fault)
    if fault := self._trial_fault():
      dafny = self.checker.dafny
      raise UserError(
        f"Dafny {dafny.version} at {dafny.path} does not tell a right proof from a wrong one. It "
        f"needs Z3, and enough verifier.megabytes.\n{fault}"
      )

  def _trial_fault(self) -> str:
    right, wrong = self.checker(_TRIALS)
    works = right == Report(True) and wrong.valid and wrong.faults
    return "" if works else right.crash or wrong.crash or repr((right, wrong))

  def __call__(self, sources: Sequence[str]) -> list[Report]:
    with self._lock:
      if len(self._reports) > _REMEMBERED:
        self._reports.clear()
      futures = [self._future(source) for source in sources]
      while self._working < min(self._workers, math.ceil(len(self._waiting) / _BATCH[0])):
        self._working += 1
        in_background(self._work)
    return [future.result() for future in futures]

  def key(self, *parts: object) -> str:
    """Names what depends on these, and on the verifier's version and limits."""
    checker = self.checker
    return fingerprint([checker.dafny.version, checker.seconds, checker.megabytes, *parts])

  def _future(self, source: str) -> Future[Report]:
    if (key := self.key(source)) not in self._reports:
      future = self._reports[key] = Future()
      match self.cache.get(key):
        case [bool(valid), list(faults)]:
          future.set_result(Report(valid, tuple(map(tuple, faults))))
        case _:
          self._waiting.append((source, future))
    return self._reports[key]

  def _work(self) -> None:
    time.sleep(_LINGER_SECONDS)
    while batch := self._take():
      try:
        reports = self.checker([source for source, _ in batch])
        is_broken = any(report.crash for report in reports) and bool(self._trial_fault())
      except Exception as error:  # Such as a full disk. Whoever waits must hear of it.
        reports = [Report(False, crash=f"{type(error).__name__}: {error}")] * len(batch)
        is_broken = True
      for (source, future), report in zip(batch, reports, strict=True):
        if not report.crash:
          self.cache.put(self.key(source), [report.valid, report.faults])
        elif is_broken:
          self._reports.pop(self.key(source), None)
        else:  # The program is to blame, and must not escape its grade.
          report = Report(False, [(0, report.crash)])
        future.set_result(report)

  def _take(self) -> list[tuple[str, Future[Report]]]:
    with self._lock:
      size = min(max(math.ceil(len(self._waiting) / self._workers), _BATCH[0]), _BATCH[-1])
      batch, self._waiting = self._waiting[:size], self._waiting[size:]
      self._working -= not batch
      return batch


def verifier_of(config: ConfigDict | None = None) -> Verifier:
  """Returns the verifier of the section `verifier`, once it is known to work."""
  options = DEFAULTS | (options_of(config, "verifier") if config else {})
  check_options("verifier", options, DEFAULTS)
  for name, least in dict(seconds=1, megabytes=512, workers=0).items():
    check_at_least(least, "verifier", **{name: options[name]})
  return _shared(installed(), *options.values())


@functools.cache
def _shared(dafny: object, seconds: int, megabytes: int, workers: int, cache: str) -> Verifier:
  verifier = Verifier(seconds, megabytes, workers, cache)
  verifier.check_ready()
  return verifier
