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
from rl_lm.rollout.seams import Generator, PromptSource, Stateful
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
    self.batch_stats = functools.partial(batch_stats, decoder, attention_for(decoder, mesh))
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
    return _in_order(self.generator.stream(self.publish(model)(), requests, sampling), requests)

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
    return _in_order(self._run.generator.stream(params, requests, sampling), requests)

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


def _logprob_program(decoder: Decoder, mesh: Mesh, temperature: float) -> Any:
  attention = attention_for(decoder, mesh)
  return jax.jit(lambda p, b: batch_stats(decoder, attention, p, b, temperature)[0].logprob)


def _output_program(objective: Objective, decoder: Decoder, mesh: Mesh, temperature: float) -> Any:
  attention = attention_for(decoder, mesh)

  def outputs(params: PyTree, batch: Batch) -> dict[str, jax.Array]:
    stats, _ = batch_stats(decoder, attention, params, batch, temperature, heads=objective.heads)
    return {"logprob": stats.logprob, "entropy": stats.entropy, **(stats.heads or {})}

  return jax.jit(outputs)


def _in_order(
  ended: Iterator[tuple[int, Completion]], requests: Sequence[Request]
) -> Iterator[Completion]:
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
