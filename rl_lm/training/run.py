"""A run's named models on their mesh: the handle that every seam is given."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from rl_lm import hosts
from rl_lm.data.packing import pack
from rl_lm.errors import UserError
from rl_lm.handover import hand_over
from rl_lm.media.encoders import Encoders
from rl_lm.mesh import ROWS, abstract_weights, device_count, shard_rows, weight_shardings
from rl_lm.model.decoder import Decoder
from rl_lm.model.fused_attention import attention_for
from rl_lm.model.token_stats import batch_stats
from rl_lm.model.tokenizer import Tokenizer
from rl_lm.programs import shared, shared_if_built
from rl_lm.rollout.hidden_states import mean_hidden_states
from rl_lm.rollout.scoring import score_groups
from rl_lm.rollout.seams import Generator, PromptSource
from rl_lm.rollout.seeds import Stream
from rl_lm.rollout.workers import Worker
from rl_lm.sampling import Completion, Request, Sampler, SamplingParams
from rl_lm.sampling.sampler import cast_matrices
from rl_lm.training.progress import progress_bar
from rl_lm.types import Batch, Episode, Example, Group, Objective, PyTree, Reward


class Run:
  """Implements `rollout.seams.Handle`. It starts with no weights.

  Attributes:
    temperature: At which log-probs are taken.
    row_tokens: The token budget of a microbatch on each device.
    generator: What samples. It runs `sampler_decoder` on `sampler_mesh`.
    encoders: The model's frozen encoders of media.
    workers: Those that are sampling and scoring ahead.
    source: The prompt source of the stage that is running.
  """

  def __init__(
    self,
    decoder: Decoder,
    tokenizer: Tokenizer,
    mesh: Mesh,
    *,
    seed: int = 0,
    temperature: float = 1.0,
    row_tokens: int = 1024,
    max_rows: int = 64,
    usual_rows: int = 0,
    sampler_mesh: Mesh | None = None,
    sampler_dtype: Any = None,
    encoders: Encoders | None = None,
  ) -> None:
    self.decoder, self.tokenizer, self.mesh = decoder, tokenizer, mesh
    self.seed, self.temperature, self.row_tokens = seed, temperature, row_tokens
    self.rows, self.encoders = device_count(mesh, ROWS), encoders
    self.abstract_params = abstract_weights(mesh, decoder.abstract_params())
    self.step = self._steps_ahead = 0
    self.params: dict[str, PyTree] = {}
    self.optimizer_states: dict[str, PyTree] = {}
    self.coefficients: dict[str, float] = {}
    self.sampler_mesh = sampler_mesh or mesh
    self.sampler_decoder = decoder.clone(dtype=sampler_dtype or decoder.dtype)
    decode = functools.partial(tokenizer.decode, keep_special=True)
    self.generator: Generator = Sampler(
      self.sampler_decoder, self.sampler_mesh, decode, max_rows, usual_rows, encoders
    )
    self.workers: list[Worker] = []
    self.source: PromptSource | None = None
    self._output_programs: dict[Objective, Any] = {}
    self.logprob_program = shared(_logprob_program, decoder, mesh, temperature)

  @property
  def version(self) -> int:
    """How many steps the weights have been trained for."""
    return self.step - self._steps_ahead

  def at_step(self, step: int) -> "Run":
    """Returns a view of the present weights, for a prompt source that works ahead to `step`."""
    view = copy.copy(self)
    view.step, view._steps_ahead = step, step - self.step
    return view

  @property
  def samples_apart(self) -> bool:
    """Whether the sampler has devices of its own."""
    return self.sampler_mesh != self.mesh

  def publish(self, model: str) -> Callable[[], PyTree]:
    """Sends a model's weights to the sampler's devices. Call the result to get them there."""
    return self._send(self.params[model])

  def _send(self, params: PyTree) -> Callable[[], PyTree]:
    if not self.samples_apart:
      return lambda: params
    cast = cast_matrices(params, self.sampler_decoder.dtype)
    return hand_over(cast, weight_shardings(self.sampler_mesh, cast))

  def wait_for_workers(self) -> None:
    """Waits until the batches ahead are scored. The sampler and the rewards are then free."""
    for worker in self.workers:
      worker.wait()

  def generate(
    self, requests: Sequence[Request], sampling: SamplingParams, model: str = "policy"
  ) -> list[Completion]:
    """Answers the requests, in order."""
    return list(self.stream(requests, sampling, model))

  def stream(
    self, requests: Sequence[Request], sampling: SamplingParams, model: str = "policy"
  ) -> Iterator[Completion]:
    """Like `generate`, but yields each completion once it and those before it have ended."""
    self.wait_for_workers()
    if sampling.guide:
      sampling = sampling.with_guide_weights(self._send(sampling.guide.weights)())
    return in_order(self.generator.stream(self.publish(model)(), requests, sampling), requests)

  def score(self, reward: Reward, groups: Iterable[Group], count: int) -> list[Group]:
    """Returns the groups with their scores."""
    self.wait_for_workers()
    return score_groups(reward, list(groups))

  def logprobs(self, episodes: Sequence[Episode], model: str = "policy") -> list[np.ndarray]:
    """Returns each episode's log-probs at the training temperature, shape [T]; 0 if not chosen."""
    params = self.params[model]
    found = self._read(episodes, lambda batch: {"logprob": self.logprob_program(params, batch)})
    return found.get("logprob", [])

  def outputs(
    self, episodes: Sequence[Episode], objective: Objective, model: str = "policy"
  ) -> dict[str, list[np.ndarray]]:
    """Likewise returns `logprob`, `entropy` and the outputs of the objective's heads, by name."""
    params = self.params[model] | ({"heads": self.params["heads"]} if objective.heads else {})
    return self._read(episodes, functools.partial(self.output_program(objective), params))

  def embed(self, texts: Sequence[str], model: str = "policy") -> np.ndarray:
    """Returns the mean of each text's final hidden states, shape [N, width]."""
    where = self.decoder, self.tokenizer, self.mesh, self.row_tokens
    return mean_hidden_states(texts, self.params[model], *where)

  def output_program(self, objective: Objective) -> Any:
    """Returns the jitted function of weights and a batch that `outputs` calls."""
    if objective not in self._output_programs:
      where = self.decoder, self.mesh, self.temperature
      self._output_programs[objective] = shared_if_built(_output_program, objective, *where)
    return self._output_programs[objective]

  def more_examples(self, count: int, attempt: int) -> Sequence[Example]:
    """Asks the prompt source again for this step, under a seed that is this attempt's own."""
    if self.source is None:
      raise UserError("Only a collector of the RL stage has a prompt source to refill from.")
    view = copy.copy(self)
    view.seed = int(np.random.default_rng((self.seed, Stream.REFILL, attempt)).integers(2**32))
    return self.source.examples(count, view)

  def check_fit(self, episodes: Sequence[Episode]) -> None:
    """Refuses an episode that is longer than the model can read."""
    for episode in episodes:
      self.decoder.arch.check_fits(episode.example.id, len(episode.context), len(episode.tokens))

  def _read(
    self, episodes: Sequence[Episode], program: Callable[[Batch], Mapping[str, jax.Array]]
  ) -> dict[str, list[np.ndarray]]:
    self.check_fit(episodes)
    bare = [dataclasses.replace(episode, columns={}) for episode in episodes]
    found: dict[str, list[Any]] = {}
    packed = pack(bare, np.zeros(len(bare)), self.row_tokens, self.rows, encoders=self.encoders)
    for batch, places in packed:
      for name, values in hosts.fetch(program(shard_rows(self.mesh, batch))).items():
        masked, column = np.where(batch.mask, values, 0), found.setdefault(name, [None] * len(bare))
        for index, place in places.items():
          column[index] = masked[place]
    return found


def _logprob_program(decoder: Decoder, mesh: Mesh, temperature: float) -> Any:
  attention = attention_for(decoder, mesh)
  return jax.jit(lambda p, b: batch_stats(decoder, attention, p, b, temperature)[0].logprob)


def _output_program(objective: Objective, decoder: Decoder, mesh: Mesh, temperature: float) -> Any:
  attention = attention_for(decoder, mesh)

  def outputs(params: PyTree, batch: Batch) -> dict[str, jax.Array]:
    stats, _ = batch_stats(decoder, attention, params, batch, temperature, heads=objective.heads)
    return {"logprob": stats.logprob, "entropy": stats.entropy, **(stats.heads or {})}

  return jax.jit(outputs)


def in_order(
  ended: Iterator[tuple[int, Completion]], requests: Sequence[Request]
) -> Iterator[Completion]:
  """Yields a generator's completions in the order of their requests."""
  waiting, due = {}, 0
  with progress_bar("sampling", len(requests), transient=True) as bar:
    for index, completion in ended:
      waiting[index] = completion
      bar.update()
      while due in waiting:
        yield waiting.pop(due)
        due += 1
  if due != len(requests):
    raise UserError(f"The generator gave no completion for request {due} of {len(requests)}.")
