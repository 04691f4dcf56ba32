"""What every objective and every advantage must obey.

The cases come from the names that a config can use, so a new built-in is tested from its first day.
"""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rl_lm import objectives
from rl_lm.commands import names, resolve
from rl_lm.commands.catalog import BUILT_IN
from rl_lm.config import changed, default_config
from rl_lm.data.packing import pack
from rl_lm.types import NO_ID, Score, TokenStats
from tests.helpers import episode

WIDTH, VOCABULARY, LIMIT = 4, 7, 12
LENGTHS = (1, 7, 2, 12, 5, 3, 9, 4)
LOGPROBS = ("logprob", "old_logprob", "sampler_logprob", "reference_logprob")
# The keys without which a name is refused.
NEEDS = {"value_head": {"advantage.name": "gae"}, "ilql": {"advantage.name": "token_rewards"}}
OBJECTIVES = {
  f"{key.removeprefix('objective.')}={name}": {key: name} | NEEDS.get(name, {})
  for key, known in BUILT_IN.items()
  if key.startswith("objective.")
  for name in known
  if key == "objective.name" or name != default_config()[key]
} | {
  "supervised": None,
  "ilql_with_traces": {"objective.name": "ilql", "ilql.trace_decay": 0.8} | NEEDS["ilql"],
  "regularised_and_masked": {
    "objective": dict(kl_coefficient=0.3, entropy_coefficient=0.2, reduction="sequence_mean"),
    "trust_region": dict(criterion="sampled_avg", mean_threshold=0.04),
  },
  "exactly_masked": {
    "trust_region": dict(criterion="combined", max_threshold=0.09, mean_threshold=0.03),
  },
  "by_whole_episodes": {
    "objective": dict(ratio="trajectory", surrogate="capped", correction="truncated_importance"),
    "objective.reduction": "constant",
    "capped.keep_gradient": True,
    "truncated_importance.level": "sequence",
  },
}
ADVANTAGES = {name: {"advantage.name": name} for name in BUILT_IN["advantage.name"]} | {
  "gae_with_kl": {"advantage.name": "gae", "gae": dict(kl_coefficient=0.1, discount=0.9)},
  "reinforce_pp_with_baseline": {
    "advantage.name": "reinforce_pp",
    "reinforce_pp": dict(baseline=True, discount=0.9),
  },
}
each_objective = pytest.mark.parametrize("name", OBJECTIVES)
each_advantage = pytest.mark.parametrize("name", ADVANTAGES)


def random_episodes():
  """Off-policy pairs on two prompts, with every column that anything reads."""
  random, episodes = np.random.default_rng(0), []
  for index, length in enumerate(LENGTHS):
    columns = {name: random.normal(-2, 0.2, length) for name in LOGPROBS}
    columns |= {name: random.random(length) for name in ("entropy", "old_value", "value_target")}
    columns["advantage"] = (-1) ** index * random.uniform(0.1, 0.5)
    # Too far from the sampler: episode 2 on average, 3 at one token, and 5, which is exempt.
    columns["sampler_kl"] = {2: 0.05, 3: [0.1] + [0.01] * 11, 5: 1.0}.get(index, 0.01)
    tokens, reward = random.integers(VOCABULARY, size=length), [1, 0, 0.5, 2, -1][index % 5]
    hidden = np.float32(random.normal(size=(length, WIDTH)))
    own = episode([1, index // 4, 3], tokens, reward, **columns).with_columns(hidden=hidden)
    episodes.append(dataclasses.replace(own, off_policy=index == 5))
  return episodes


def with_observations(own):
  """Puts an untrained token after the first and after the last, with NaN in its columns."""

  def spaced(values, filler):
    return np.insert(values, [1, len(values)], filler, axis=0)

  per_token = None if own.score.per_token is None else spaced(own.score.per_token, 0)
  return dataclasses.replace(
    own,
    score=dataclasses.replace(own.score, per_token=per_token),
    tokens=spaced(own.tokens, 1),
    chosen=spaced(own.chosen, False),
    turns=spaced(own.turns, 0),
    columns={name: spaced(values, np.nan) for name, values in own.columns.items()},
  )


def untrained(own):
  return dataclasses.replace(own, chosen=np.zeros_like(own.chosen))


def stretched(batch, mesh):
  """Returns the batch with rows of twice the length, and a row on each of the mesh's devices."""

  def pad(values, filler=0):
    extra = (0, mesh.size - len(values)), (0, 128), *[(0, 0)] * (values.ndim - 2)
    return np.pad(values, extra, constant_values=filler)

  layout = jax.tree.map(lambda ids: pad(ids, NO_ID), batch.layout)
  batch = jax.tree.map(pad, batch)._replace(layout=layout)
  return jax.device_put(batch, NamedSharding(mesh, PartitionSpec("data")))


class Harness:
  """Runs an objective, with its heads, as the learner does, on given log-probs and states."""

  def __init__(self, keys):
    self.objective = objectives.supervised_objective()
    if keys is not None:
      self.objective = resolve.objective_of(changed(default_config(), keys))
    self.heads, random = {}, np.random.default_rng(1)
    if heads := self.objective.heads:
      shapes = jax.eval_shape(lambda: heads.init(jax.random.key(0), WIDTH, VOCABULARY))
      self.heads = jax.tree.map(lambda x: np.float32(random.normal(0, 0.2, x.shape)), shapes)
    self._run = jax.jit(jax.value_and_grad(self._loss, (0, 1), has_aux=True))

  def _loss(self, heads, outputs, batch, filler):
    def spoil(values):
      return jnp.where(batch.mask, values, filler)

    stats = TokenStats(spoil(outputs["logprob"]), spoil(outputs["entropy"]))
    if self.objective.needs_sampler_distribution:
      stats = stats._replace(sampler_kl=spoil(batch.columns["sampler_kl"]))
    if self.objective.heads:
      hidden = jnp.nan_to_num(outputs["hidden"], nan=9.0)  # A model's states are always finite.
      stats = stats._replace(
        heads=jax.tree.map(spoil, self.objective.heads.apply(heads, hidden, batch))
      )
    columns = {name: spoil(x) for name, x in batch.columns.items() if name != "hidden"}
    spoilt = batch._replace(
      weight=spoil(batch.weight), advantage=spoil(batch.advantage), columns=columns
    )
    return self.objective.loss(stats, spoilt, self.objective.coefficients)

  def __call__(self, episodes, *, row_tokens=128, rows=1, mesh=None, filler=0.0):
    """Returns the sums of loss, metrics and heads' gradient, and each trained token's gradient."""
    lengths = np.array([e.chosen.sum() for e in episodes])
    weights = objectives.episode_weights(self.objective.reduction, lengths, LIMIT)
    sums, tokens = [], {}
    for batch, places in pack(episodes, weights, row_tokens, rows, self.objective.together):
      batch = stretched(batch, mesh) if mesh else batch
      outputs = {name: batch.columns[name] for name in ("logprob", "entropy", "hidden")}
      (loss, metrics), (heads, slopes) = jax.device_get(
        self._run(self.heads, outputs, batch, np.float32(filler))
      )
      assert not any(x[~np.asarray(batch.mask)].any() for x in slopes.values())
      sums.append((loss, metrics, heads))
      for index, place in places.items():
        if (chosen := episodes[index].chosen).any():
          tokens[index] = {name: x[place][chosen] for name, x in slopes.items()}
    self.microbatches = len(sums)
    result = jax.tree.map(lambda *x: sum(x), *sums), tokens
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result))
    return result


@functools.cache
def harness(name):
  return Harness(OBJECTIVES[name])


@pytest.fixture(autouse=True)
def forbid_rank_promotion():
  """Overrides the folder's rule, since heads broadcast their weights over the tokens."""


@pytest.fixture(scope="module")
def mesh():
  return Mesh(np.array(jax.devices()[:4]), "data")


def assert_same(found, expected):
  chex.assert_trees_all_close(found, expected, rtol=1e-5, atol=2e-6)


@each_objective
def test_an_objective_has_something_to_get_wrong(name):
  (loss, metrics, _), tokens = harness(name)(random_episodes())
  assert loss and metrics
  assert sum(any(x.any() for x in slopes.values()) for slopes in tokens.values()) >= 2


def test_the_exact_mask_drops_two_episodes_and_spares_the_off_policy_one():
  _, tokens = harness("exactly_masked")(random_episodes())
  assert sorted(index for index, slopes in tokens.items() if not slopes["logprob"].any()) == [2, 3]


@each_objective
def test_padding_changes_no_objective(name, mesh):
  run, episodes = harness(name), random_episodes()
  expected = run(episodes)
  for filler in (np.nan, np.inf, -np.inf, 50):
    assert_same(run(episodes, filler=filler), expected)
  assert_same(run(episodes, mesh=mesh, filler=np.nan), expected)  # Longer rows, and empty ones.
  assert_same(run([with_observations(e) for e in episodes], filler=np.nan), expected)
  assert_same(run([*episodes, *map(untrained, episodes[:2])], filler=np.nan), expected)


@each_objective
def test_microbatches_and_devices_change_no_objective(name, mesh):
  run, episodes = harness(name), random_episodes()
  expected = run(episodes)
  assert_same(run(episodes, row_tokens=16), expected)
  assert run.microbatches >= 3
  assert_same(run(episodes, row_tokens=16, rows=4, mesh=mesh), expected)


@each_objective
def test_an_empty_mask_gives_an_objective_zero(name):
  result = harness(name)([untrained(e) for e in random_episodes()], filler=np.nan)
  assert not any(np.any(leaf) for leaf in jax.tree.leaves(result))


def advantages(name, groups):
  """Returns the episodes, with the columns that the advantage gives them."""
  config = changed(default_config(), ADVANTAGES[name])
  results, episodes = names.seam(config, "advantage.name", config.advantage.name)(groups), []
  for group, found in zip(groups, results, strict=True):
    for own, result in zip(group, found, strict=True):
      columns = result if isinstance(result, dict) else {"advantage": result}
      assert all(x.shape == own.tokens.shape and np.isfinite(x).all() for x in columns.values())
      episodes.append(own.with_columns(**columns))
  return episodes


def on_trained_tokens(episodes):
  return [[e.columns[name][e.chosen] for name in ("advantage", "value_target")] for e in episodes]


def in_detail(own):
  """Adds the critiques, and the rewards for single tokens, that some advantages read."""
  places = np.arange(len(own.tokens), dtype=np.float32)
  parts = {"critique_format": 1 / len(places), "critique_consistency": len(places) % 2}
  score = dataclasses.replace(own.score, parts=parts, per_token=np.cos(places) / 8)
  own = own.with_columns(critique=places % 2, step=places // 2, verdict=places // 2 % 2)
  return dataclasses.replace(own, score=score)


def random_groups(change=lambda own: own):
  episodes = [change(in_detail(e)) for e in random_episodes()]
  return [episodes[:4], episodes[4:]]


@each_advantage
def test_padding_changes_no_advantage(name):
  first, second = random_groups()
  expected = on_trained_tokens(advantages(name, [first, second]))
  assert sum(own[0].any() for own in expected) >= 2
  assert_same(on_trained_tokens(advantages(name, random_groups(with_observations))), expected)

  failed = dataclasses.replace(first[1], score=Score(None))
  *found, beside, alone = advantages(name, [first, [*second, failed], [failed]])
  assert_same(on_trained_tokens(found), expected)
  assert not beside.columns["advantage"].any() and not alone.columns["advantage"].any()


@each_advantage
def test_order_microbatches_and_devices_change_no_advantage(name, mesh):
  episodes = advantages(name, random_groups())
  backwards = advantages(name, [group[::-1] for group in random_groups()[::-1]])
  assert_same(on_trained_tokens(backwards[::-1]), on_trained_tokens(episodes))
  run = harness("critic=value_head")
  assert_same(run(episodes, row_tokens=16), run(episodes))
  assert_same(run(episodes, row_tokens=16, rows=4, mesh=mesh), run(episodes))


@each_advantage
def test_an_empty_mask_gives_an_advantage_nothing_to_teach(name):
  result = harness("critic=value_head")(advantages(name, random_groups(untrained)))
  assert not any(np.any(leaf) for leaf in jax.tree.leaves(result))
  failed = random_groups(lambda own: dataclasses.replace(own, score=Score(None)))
  assert not any(e.columns["advantage"].any() for e in advantages(name, failed))
