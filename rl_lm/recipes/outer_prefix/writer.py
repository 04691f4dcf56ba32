"""Has the weak model write solutions, and the starting policy decide where each is cut."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_lm.config import options_of
from rl_lm.errors import UserError
from rl_lm.objectives import supervised_objective
from rl_lm.options import check_at_least
from rl_lm.programs import build_once
from rl_lm.recipes.outer_prefix.cutting import Cutter, step_means
from rl_lm.recipes.outer_prefix.store import FAILED, Row, digest
from rl_lm.recipes.parts import shared_out
from rl_lm.recipes.teachers import IDENTITY
from rl_lm.rewards.judges import Failure, Judge, Reply
from rl_lm.rollout.seeds import Stream
from rl_lm.training.job import Job
from rl_lm.training.run import Run
from rl_lm.types import Episode, Example

SECTION = "weak"

# What shapes a prefix, and may change until the run has a checkpoint.
_KEYS = (
  *("seed", "model.name", "model.dtype", "supervised.steps", "rollout.stop_strings"),
  *("data.chat", "data.system_prompt", "data.instruction"),
)
_SOLUTION, _CUT = 1, 2


@dataclasses.dataclass(frozen=True)
class PrefixWriter:
  """Makes the store's rows. The job's run must hold the starting policy by then."""

  job: Job
  weak: Judge
  temperature: float
  max_tokens: int
  cutter: Cutter

  def __post_init__(self) -> None:
    check_at_least(0, "outer_prefix", temperature=self.temperature)
    check_at_least(2, "outer_prefix", max_tokens=self.max_tokens)
    if not self.job.run.tokenizer.backend.is_fast:
      raise UserError(
        "The policy's tokenizer cannot say where its tokens lie in a text, which splitting into "
        "steps needs. Use a version of the model that has a tokenizer.json."
      )

  @property
  def settings(self) -> dict[str, Any]:
    """What its rows depend on, beside their prompts."""
    config = self.job.config
    weak = options_of(config, SECTION)
    return {
      **{key: config[key] for key in _KEYS},
      **{f"{SECTION}.{key}": weak.get(key, "") for key in IDENTITY},
      "model.scratch": config.model.scratch.to_dict(),
      "temperature": self.temperature,
      "max_tokens": self.max_tokens,
      **dataclasses.asdict(self.cutter),
    }

  def __call__(self, examples: Sequence[Example]) -> list[Row]:
    rows: list[Row] = []
    waiting: list[tuple[Row, Episode, list[int]]] = []
    for example, reply in zip(examples, shared_out(examples, self._solve), strict=True):
      if isinstance(reply, Failure):
        rows.append({"prefix": "", "dropped": FAILED, "cause": reply.cause})
        continue
      solution = reply.text.encode(errors="replace").decode()  # JSON can hold half a character.
      rows.append({"prefix": "", "dropped": "one_step", "solution": solution})
      episode, ends = self._in_steps(example, solution)
      if len(ends) > 1:
        waiting.append((rows[-1], episode, ends))
    entropies = token_entropies(self.job.run, [episode for _, episode, _ in waiting])
    for (row, episode, ends), values in zip(waiting, entropies, strict=True):
      row |= self._cut(episode, ends, step_means(values, ends))
    return rows

  def _solve(self, examples: Sequence[Example]) -> Sequence[Reply | Failure]:
    return self.weak.generate(
      [self.job.encode.worded(example.prompt) for example in examples],
      max_new_tokens=min(self.max_tokens, self.cutter.limit),
      temperature=self.temperature,
      seeds=[self._seed(example, _SOLUTION) for example in examples],
      stop=tuple(self.job.config.rollout.stop_strings),
    )

  def _in_steps(self, example: Example, solution: str) -> tuple[Episode, list[int]]:
    """The policy may need more tokens for it than the weak model did, or than its context holds."""
    run, context = self.job.run, self.job.encode(example)
    tokens, ends = self.cutter.split(solution, run.tokenizer)
    ids = tokens[: run.decoder.arch.context_length - len(context)]
    episode = Episode.given(example, context, ids)
    return episode, [*(end for end in ends if end < len(ids)), len(ids)]

  def _cut(self, episode: Episode, ends: Sequence[int], entropies: Sequence[float]) -> Row:
    tokenizer = self.job.run.tokenizer
    steps = self.cutter.steps_to_keep(entropies, self._seed(episode.example, _CUT))
    prefix = tokenizer.decode(episode.tokens[: ends[steps - 1]].tolist(), keep_special=True)
    return {
      "prefix": prefix,
      "dropped": self.cutter.fault(prefix, tokenizer),
      "steps": steps,
      "entropies": [round(entropy, 4) for entropy in entropies],
    }

  def _seed(self, example: Example, use: int) -> tuple[int, ...]:
    return self.job.run.seed, Stream.PREFIXES, int(digest(example.prompt)[:8], 16), use


def token_entropies(run: Run, episodes: Sequence[Episode]) -> list[np.ndarray]:
  """Returns the entropy of the policy's whole distribution before each token, at temperature 1."""
  at_one = Run(run.decoder, run.tokenizer, run.mesh, row_tokens=run.row_tokens)
  at_one.params = run.params
  return at_one.outputs(episodes, build_once(supervised_objective)).get("entropy", [])
