"""The handle of a collector that works ahead of the learner."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from rl_lm.errors import UserError
from rl_lm.rollout.seams import Stateful
from rl_lm.sampling import Completion, Request, SamplingParams
from rl_lm.training.run import Run, in_order
from rl_lm.types import Episode, Example, Group, Objective


class RunAhead:
  """The `Handle` of a collector that samples batch `step` with the run's present weights.

  A sampler on devices of its own is handed only the named `models`.
  """

  def __init__(
    self, run: Run, step: int, score: Callable[..., list[Group]], models: Sequence[str]
  ) -> None:
    self.seed, self.tokenizer, self.coefficients = run.seed, run.tokenizer, dict(run.coefficients)
    self.step, self.version, self.score = step, run.step, score
    self._run = run.at_step(step)
    # Apart, the learner goes on meanwhile, and overwrites its arrays.
    apart = run.samples_apart
    self.params, self.optimizer_states = ({}, {}) if apart else (run.params, run.optimizer_states)
    self._published = {name: run.publish(name) for name in (models if apart else run.params)}

  def generate(
    self, requests: Sequence[Request], sampling: SamplingParams, model: str = "policy"
  ) -> list[Completion]:
    return list(self.stream(requests, sampling, model))

  def stream(
    self, requests: Sequence[Request], sampling: SamplingParams, model: str = "policy"
  ) -> Iterator[Completion]:
    if model not in self._published:
      self._check_shares_devices()
    params = self._published[model]()
    return in_order(self._run.generator.stream(params, requests, sampling), requests)

  def logprobs(self, episodes: Sequence[Episode], model: str = "policy") -> list[np.ndarray]:
    self._check_shares_devices()
    return self._run.logprobs(episodes, model)

  def outputs(
    self, episodes: Sequence[Episode], objective: Objective, model: str = "policy"
  ) -> dict[str, list[np.ndarray]]:
    self._check_shares_devices()
    return self._run.outputs(episodes, objective, model)

  def embed(self, texts: Sequence[str], model: str = "policy") -> np.ndarray:
    self._check_shares_devices()
    return self._run.embed(texts, model)

  def more_examples(self, count: int, attempt: int) -> Sequence[Example]:
    if self._run.samples_apart and isinstance(self._run.source, Stateful):
      raise UserError(
        "A prompt source that keeps state cannot refill a batch from the sampler's own thread, as "
        "its answer would depend on the clock. Set mesh.sampler.devices=0."
      )
    return self._run.more_examples(count, attempt)

  def _check_shares_devices(self) -> None:
    if self._run.samples_apart:
      raise UserError(
        "A collector that works ahead on the sampler's own devices can only sample from the "
        "policy and the reference. Set mesh.sampler.devices=0 or rollout.max_staleness=0."
      )
