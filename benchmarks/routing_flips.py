"""Does Trust Region Masking reject the episodes in which a mixture of experts routed differently?

  python -m benchmarks.routing_flips

The sampler computes in bfloat16 and the learner in float32, from the same weights. Flips are found
without the mask, by listening to the routers of both as they run. The controls are a dense model
with as many active weights, and a sampler in float32. Each model is measured as it is initialised,
and again once it has learnt to write sums and their answers.
"""

import collections
import itertools
import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from rl_lm import objectives, optim
from rl_lm.data.packing import pack
from rl_lm.mesh import make_mesh
from rl_lm.model.architecture import read_architecture
from rl_lm.model.card import ModelCard
from rl_lm.model.decoder import Decoder
from rl_lm.model.experts import Router
from rl_lm.model.fused_attention import attention_for
from rl_lm.model.token_stats import batch_stats
from rl_lm.sampling import Request, Sampler, SamplingParams
from rl_lm.tasks.arithmetic import sums
from rl_lm.training.learner import Learner
from rl_lm.training.run import Run
from rl_lm.types import Batch, Episode, Example, PyTree

SEEDS, EPISODES, TOKENS, STEPS = (0, 1, 2), 256, 24, 300
THRESHOLDS = (0.05, 0.001)
MODELS: dict[str, dict[str, Any]] = {
  "experts": {
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
  },
  "dense": {"model_type": "qwen3", "intermediate_size": 128, "head_dim": 16},
}


class Found(NamedTuple):
  """For each episode: whether any routing differed, its largest KL, and the mask's verdicts."""

  flipped: np.ndarray
  largest_kl: np.ndarray
  rejected: Mapping[float, np.ndarray]


class Trial:
  """Samples from the run's policy in `dtype`, and scores with the run's own decoder."""

  def __init__(self, run: Run, dtype: Any, episodes: int = EPISODES, tokens: int = TOKENS) -> None:
    self._run, self._episodes, self._tokens = run, episodes, tokens
    self._decoder = run.decoder.clone(dtype=dtype)
    self._sampler = Sampler(self._decoder, run.mesh, run.tokenizer.decode, max_rows=episodes)
    self._judge = jax.jit(self._judge_program)
    self._heard: list[np.ndarray] = []

  def measure(self, seed: int) -> Found:
    """Draws episodes of one length from a one-token prompt, so that every token is decoded."""
    run, count, params = self._run, self._episodes, self._run.params["policy"]
    requests = [Request(run.tokenizer.stop_ids[:1], (seed, i)) for i in range(count)]
    sampling = SamplingParams(self._tokens, keep_hidden=True)
    done, sampled = self._listening(self._sampler.generate, params, requests, sampling)
    episodes = [
      _episode(run, d.tokens, sampler_logprob=d.logprobs, sampler_hidden=d.hidden) for d in done
    ]
    ((batch, places),) = pack(episodes, np.ones(count), count * self._tokens)
    (kl, accepted), scored = self._listening(self._judge, params, batch, self._decoder.head(params))

    def by_episode(values: np.ndarray) -> np.ndarray:
      return np.stack([np.asarray(values)[places[i]] for i in range(count)])

    flipped = np.zeros(count, bool)
    if layers := len(scored):
      # Both to [episode, token, layer, active]. The sampler's first calls are its empty prefill.
      ours = np.reshape(sampled[-self._tokens * layers :], (self._tokens, layers, count, -1))
      theirs = by_episode(np.stack(scored, axis=1)[None])
      flipped = (ours.transpose(2, 0, 1, 3) != theirs).any(axis=(1, 2, 3))
    rejected = {limit: ~np.min(by_episode(kept), axis=1) for limit, kept in accepted.items()}
    return Found(flipped, by_episode(kl).max(1), rejected)

  def _judge_program(self, params: PyTree, batch: Batch, sampler_head: jax.Array) -> PyTree:
    decoder, mesh = self._run.decoder, self._run.mesh
    stats, _ = batch_stats(decoder, attention_for(decoder, mesh), params, batch, 1.0, sampler_head)
    masks = {limit: objectives.trust_region("max", max_threshold=limit) for limit in THRESHOLDS}
    return stats.sampler_kl, {limit: mask.accept(stats, batch) for limit, mask in masks.items()}

  def _listening(self, function: Callable[..., Any], *args: Any) -> tuple[Any, list[np.ndarray]]:
    """Also returns the experts that each call of a router chose, in the order of the calls."""

    def listen(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
      out = method(*args, **kwargs)
      if isinstance(context.module, Router):
        jax.debug.callback(lambda chosen: self._heard.append(np.sort(chosen)), out[1], ordered=True)
      return out

    self._heard.clear()
    with nn.intercept_methods(listen):
      result = function(*args)
    jax.effects_barrier()
    return result, self._heard[:]


def _episode(run: Run, tokens: Any, **columns: Any) -> Episode:
  tokens = np.asarray(tokens, np.int32)
  chosen, turns = np.ones_like(tokens, bool), np.zeros_like(tokens)
  return Episode(
    Example("", ""), run.tokenizer.stop_ids[:1], tokens, chosen, turns, columns=columns
  )


def _teach(learner: Learner, seed: int) -> None:
  run, problems = learner.run, sums(3, "train", random.Random(seed))
  run.optimizer_states["policy"] = learner.init_state(run.params["policy"])
  for _ in range(STEPS):
    texts = [f"{p.prompt} {p.answer}.".ljust(TOKENS) for p in itertools.islice(problems, 16)]
    learner.update([_episode(run, run.tokenizer.encode(text)) for text in texts])


def main() -> None:
  card = ModelCard.from_scratch(layers=2, width=64, heads=4)
  found = collections.defaultdict(list)
  for model, keys in MODELS.items():
    arch = read_architecture({**card.config, "architectures": None, **keys})
    run = Run(Decoder(arch), card.tokenizer, make_mesh())
    optimizer = optim.make_optimizer("adamw", 3e-3, max_grad_norm=1.0)
    learner = Learner(run, objectives.supervised_objective(), optimizer)
    dtypes = ("bfloat16", "float32") if arch.experts else ("bfloat16",)
    trials = {dtype: Trial(run, jnp.dtype(dtype)) for dtype in dtypes}
    for seed, weights in itertools.product(SEEDS, ("random", "trained")):
      if weights == "random":
        run.params["policy"] = run.decoder.random_params(jax.random.key(seed))
      else:
        _teach(learner, seed)
      for dtype, trial in trials.items():
        found[weights, model, dtype].append(trial.measure(seed))

  limits = " | ".join(f"Rejected at {limit}" for limit in THRESHOLDS)
  print(f"| Weights | Model | Sampler | Routing | Episodes | {limits} | Median of largest KL |")
  for arm, flipped in itertools.product(sorted(found), (True, False)):
    seeds = [(f, f.flipped == flipped) for f in found[arm]]
    if (kl := np.concatenate([f.largest_kl[among] for f, among in seeds])).size:
      counts = [[among.sum() for _, among in seeds]]
      counts += [[f.rejected[limit][among].sum() for f, among in seeds] for limit in THRESHOLDS]
      cells = [", ".join(map(str, by_seed)) for by_seed in counts]
      row = *arm, "flipped" if flipped else "same", *cells, f"{np.median(kl):.0e}"
      print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
  main()
