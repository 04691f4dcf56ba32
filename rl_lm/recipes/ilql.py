"""Implicit language Q-learning (arXiv 2206.11871), and decoding by its values. See docs/ilql.md.

The policy is fitted to the logged responses as the behaviour model. On its final hidden states sit
a value head, two Q heads over the vocabulary, and slow copies of those two.
"""

import dataclasses
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from absl import logging
from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.errors import UserError
from rl_lm.model.decoder import look_up
from rl_lm.model.products import contract, project_few
from rl_lm.model.token_stats import CHUNK, Readout, token_stats
from rl_lm.objectives.segments import tally, weighted_total
from rl_lm.objectives.values import expectile_loss, ilql_logits, q_targets
from rl_lm.optim.optimizers import BoundedOptimizer
from rl_lm.options import check_at_least, check_within
from rl_lm.programs import build_once
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.seams import Collector, Handle
from rl_lm.rollout.seeds import Stream
from rl_lm.sampling import Guide
from rl_lm.types import Batch, Example, Group, Heads, Objective, PyTree, Tally, TokenStats

_TWINS = ("q1", "q2")


def ilql_objective(
  *,
  config: ConfigDict | None = None,
  discount: float = 0.99,
  trace_decay: float = 0.0,
  expectile: float = 0.7,
  cql_coefficient: float = 0.01,
  likelihood_coefficient: float = 1.0,
  polyak: float = 0.05,
  learning_rate: float = 1e-3,
) -> Objective:
  """Returns L_Q + L_V + c * L_CQL, plus the behaviour model's negative log-likelihood.

  Each token's reward is read from `batch.advantage`.

  Args:
    config: The run's, for its reduction.
    discount: Gamma, for each token that the policy chose.
    trace_decay: Lambda. At 0, as in the paper, Q learns from the next state's V. At 1 it learns
      from the logged return, which is quicker but never joins the good parts of two responses.
    expectile: Tau. At 0.5, V is the behaviour's own value; towards 1, that of its best actions.
    cql_coefficient: c, which pushes down the values of tokens that the data never shows.
    likelihood_coefficient: The weight of the behaviour model's loss.
    polyak: The share of the way by which the slow heads follow the others at each update.
    learning_rate: Of the heads alone.
  """
  if config and config.advantage.name != "token_rewards" and ":" not in config.advantage.name:
    raise ValueError(
      f"ILQL learns from rewards, but advantage.name={config.advantage.name} would give it "
      "advantages. Set advantage.name=token_rewards."
    )
  check_at_least(0, "ilql", cql_coefficient=cql_coefficient, learning_rate=learning_rate)
  check_at_least(0, "ilql", likelihood_coefficient=likelihood_coefficient)
  for name, share in dict(discount=discount, polyak=polyak).items():
    if not 0 < share <= 1:
      raise ValueError(f"{name} must be above 0 and at most 1, but is {share}.")
  check_within(0, 1, "ilql", trace_decay=trace_decay)
  if not 0 < expectile < 1:
    raise ValueError(f"expectile must lie between 0 and 1, but is {expectile}.")
  return build_once(
    _objective,
    heads=build_once(_heads, learning_rate=learning_rate, polyak=polyak),
    reduction=config.objective.reduction if config else "token_mean",
    discount=discount,
    expectile=expectile,
    cql=cql_coefficient,
    likelihood=likelihood_coefficient,
    **({"trace_decay": trace_decay} if trace_decay else {}),
  )


def _objective(heads: Heads, reduction: str, **coefficients: float) -> Objective:
  return Objective(_loss, coefficients, reduction, needs_old=False, heads=heads)


def _loss(
  stats: TokenStats, batch: Batch, coefficients: Mapping[str, jax.Array]
) -> tuple[jax.Array, Mapping[str, Tally]]:
  assert stats.heads is not None
  named = {**stats.heads, "nll": -stats.logprob}
  # Masking only the result is too late, as the backward pass multiplies 0 by NaN.
  x = {name: jnp.where(batch.mask, values, 0) for name, values in named.items()}
  decays = coefficients["discount"], coefficients.get("trace_decay")
  target = q_targets(batch.advantage, x["value"], batch, *decays)
  q_loss = (target - x["q1"]) ** 2 + (target - x["q2"]) ** 2
  value_loss = expectile_loss(x["value"], x["slow_q"], coefficients["expectile"])
  losses = q_loss + value_loss + coefficients["cql"] * x["cql_loss"]
  losses += coefficients["likelihood"] * x["nll"]
  shown = {name: x[name] for name in ("value", "slow_q", "cql_loss", "nll")}
  shown |= {"q_loss": q_loss, "value_loss": value_loss, "entropy": stats.entropy}
  return weighted_total(losses, batch), {name: tally(v, batch.mask) for name, v in shown.items()}


def _heads(learning_rate: float, polyak: float) -> Heads:
  return Heads(_init, _apply, _with_slow_copies(optax.adam(learning_rate), polyak))


def _init(key: jax.Array, width: int, vocab_size: int) -> PyTree:
  """Every output starts at 0, so that new heads steer nothing."""

  def head(key: jax.Array) -> PyTree:
    kernel = jax.random.normal(key, (width, width)) * width**-0.5
    return {"kernel": kernel, "bias": jnp.zeros(width), "out": jnp.zeros(width)}

  value, *twins = map(head, jax.random.split(key, 3))
  rows = {"lm_head": jnp.zeros((vocab_size, width))}
  q = {name: twin | rows for name, twin in zip(_TWINS, twins, strict=True)}
  return {"online": {"value": value, **q}, "slow": q}


def _read(head: PyTree, hidden: jax.Array) -> tuple[jax.Array, jax.Array]:
  """Returns a head's features [..., width], and the part of its output that all tokens share.

  With that part, a rare token's Q starts near the state's value rather than at 0.
  """
  x = hidden.astype(jnp.float32)
  x *= jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-6)
  x = contract("...i,io->...o", x, head["kernel"].astype(hidden.dtype)) + head["bias"]
  # An Adam step moves each output weight by the rate. So scaled, one rate suits every width.
  features = jax.nn.gelu(x) * (64 / x.shape[-1])
  return features, jnp.sum(features * head["out"], axis=-1)


def _apply(weights: PyTree, hidden: jax.Array, batch: Batch) -> dict[str, jax.Array]:
  targets, mask = jnp.asarray(batch.targets), jnp.asarray(batch.mask)

  def q_of_targets(head: PyTree, hidden: jax.Array) -> tuple[jax.Array, jax.Array]:
    features, shared = _read(head, hidden)
    return features, shared + jnp.sum(features * look_up(head["lm_head"], targets), axis=-1)

  slow = [q_of_targets(*jax.lax.stop_gradient((weights["slow"][q], hidden)))[1] for q in _TWINS]
  outputs = {"value": _read(weights["online"]["value"], hidden)[1], "slow_q": jnp.minimum(*slow)}
  cql_loss = jnp.zeros(mask.shape)
  for name in _TWINS:
    head = weights["online"][name]
    features, outputs[name] = q_of_targets(head, hidden)
    # The shared part cancels in a softmax.
    readout = Readout(features.astype(hidden.dtype), head["lm_head"].astype(hidden.dtype))
    cql_loss -= token_stats(readout, None, targets, mask, 1.0, min(CHUNK, mask.shape[1])).logprob
  return outputs | {"cql_loss": cql_loss}


def _with_slow_copies(inner: optax.GradientTransformation, polyak: float) -> BoundedOptimizer:
  """`inner` trains the online heads, and the slow ones then move towards their new weights."""

  def update(gradient: PyTree, state: PyTree, weights: PyTree) -> tuple[PyTree, PyTree]:
    steps, state = inner.update(gradient["online"], state, weights["online"])
    new = optax.apply_updates(weights["online"], steps)
    gaps = optax.tree.sub({name: new[name] for name in _TWINS}, weights["slow"])
    return {"online": steps, "slow": optax.tree.scale(polyak, gaps)}, state

  return BoundedOptimizer(lambda weights: inner.init(weights["online"]), update)  # type: ignore[arg-type]


def value_guide(heads: PyTree, beta: float) -> Guide:
  """Returns what makes a sampler decode from log pi + beta * (Q - V), given a run's `heads`."""
  value = heads["online"]["value"]
  # As a weight, another beta compiles nothing. Under this name it is not rounded to bfloat16.
  return Guide(_lean, {**heads["slow"], "value": value, "scale": 0 * value["out"][:1] + beta})


def _lean(weights: PyTree, logits: jax.Array, hidden: jax.Array) -> jax.Array:
  def q_of_all(head: PyTree) -> jax.Array:
    features, shared = _read(head, hidden)
    return shared[:, None] + project_few(head["lm_head"], features)

  q = jnp.minimum(*(q_of_all(weights[name]) for name in _TWINS))
  return ilql_logits(logits, q, _read(weights["value"], hidden)[1], weights["scale"][0])


def value_guided(
  collect: Collector, *, config: ConfigDict, workdir: Workdir | None = None, beta: float = 4.0
) -> Collector:
  """Samples from log pi + beta * (Q - V). Before training there are no heads, and nothing changes.

  Args:
    collect: The plain collector.
    config: The run's.
    workdir: The run's, if it has one.
    beta: How far to lean. A token whose Q is higher by 1 / beta gets e times the odds.
  """
  if not isinstance(collect, GroupCollector):
    raise ValueError("value_guided changes how tokens are drawn, so name it first in the list.")
  if config.objective.name != "ilql" and ":" not in config.objective.name:
    raise ValueError(
      f"value_guided reads the Q heads of objective.name=ilql, which {config.objective.name} lacks."
    )
  if not math.isfinite(beta):
    raise ValueError(f"beta must be finite, but is {beta}.")
  if collect.stream == Stream.TRAINING:
    raise ValueError("value_guided is for eval.collector. Training needs the model's own samples.")
  plain = collect.sampling

  def collect_guided(examples: Sequence[Example], run: Handle) -> Sequence[Group]:
    heads = run.params.get("heads")
    if heads is None and not (workdir and workdir.is_before_rl) and hosts.is_first():
      logging.warning(
        "This model has no Q heads, so its samples are not guided. hf/ holds only the behaviour "
        "model: pass the run's --workdir and no other model.name."
      )
    if heads is None or not beta:
      return collect(examples, run)
    if "slow" not in heads:
      raise UserError(f"value_guided needs ILQL's heads, but {config.objective.name} has others.")
    # The one collector is kept, since it counts calls to give each its own random numbers.
    collect.sampling = dataclasses.replace(plain, guide=value_guide(heads, beta))
    try:
      return collect(examples, run)
    finally:
      collect.sampling = plain

  vars(collect_guided).update(reward=collect.reward)  # best_of_n compares its scorer with it.
  return collect_guided


def with_guess(row: Mapping[str, Any]) -> dict[str, Any]:
  """A row function that turns a task of whole numbers into a log, for `ilql:tiny`."""
  right = zlib.crc32(repr(row).encode()) % 2
  return {**row, "response": str(int(row["answer"]) + 1 - right), "reward": right}
