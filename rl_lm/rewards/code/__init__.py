"""Rewards Python that passes its row's unit tests. See docs/code.md."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from rl_lm import sandbox
from rl_lm.data.coding import UnitTests, unit_tests
from rl_lm.errors import UserError
from rl_lm.rewards.code.finding import program_in
from rl_lm.rewards.code.running import failures
from rl_lm.types import Episode, Example, Group, Outcome, Score


class CodeReward:
  """A `Reward` of 1 if every test passes. The share that passed is logged as `tests_passed`.

  Args:
    partial: Whether that share is the reward.
    seconds: Processor time for one program, over all its tests.
    megabytes: Its memory.
    workers: How many programs run at once; 0 means one for each core.
  """

  concurrent, needs_timeout = True, False

  def __init__(
    self, *, partial: bool = False, seconds: int = 5, megabytes: int = 2048, workers: int = 0
  ) -> None:
    if seconds < 1 or megabytes < 128 or workers < 0:
      raise UserError(
        "code.seconds must be at least 1, code.megabytes at least 128, and code.workers at least 0."
      )
    self._partial, self._pool = partial, ThreadPoolExecutor(workers or sandbox.cores())
    run = functools.partial(failures, seconds=seconds, megabytes=megabytes)
    self._failures = functools.lru_cache(maxsize=4096)(run)

  def check_examples(self, examples: Sequence[Example]) -> None:
    """Refuses a machine with no sandbox, and rows whose tests are missing or are not Python."""
    sandbox.require("The reward code")
    for example in examples:
      _tests_of(example)

  def __call__(self, episodes: Group) -> list[Score]:
    sandbox.require("The reward code")
    jobs = [_job(episode) for episode in episodes]
    running = {job: self._pool.submit(self._failures, *job) for job in dict.fromkeys(jobs) if job}
    return [self._score(running[job].result() if job else None) for job in jobs]

  def _score(self, found: Sequence[str] | None) -> Score:
    if found is None:
      return Score(0.0, {"tests_passed": 0.0}, Outcome.MALFORMED)
    share = found.count("") / len(found)
    outcome = Outcome.CORRECT if share == 1 else Outcome.WRONG
    return Score(share if self._partial else float(share == 1), {"tests_passed": share}, outcome)


def _job(episode: Episode) -> tuple[tuple[str, ...], UnitTests] | None:
  tests = _tests_of(episode.example)
  program = program_in(episode.text, tests)
  return None if program is None else (program, tests)


def _tests_of(example: Example) -> UnitTests:
  try:
    return unit_tests(example.fields)
  except UserError as error:
    raise UserError(f"{example.id}: {error}") from None
