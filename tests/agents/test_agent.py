import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rl_lm
from rl_lm.agents import ACTION_MASK, Agent, PpoOptions, Trajectory, network, ppo
from rl_lm.agents.agent import FIRST_TRAINING_SEED
from rl_lm.agents.stage import load_agent, train_agent
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.errors import RunError, UserError
from rl_lm.training.stage import Stage
from tests.commands.conftest import read_lines

OPTIONS = PpoOptions(width=8, layers=1, rollout_steps=64, learning_rate=2e-2, discount=0.0)


class Matching:
  """Pays for the action that the observation shows. It reuses its array, as some games do."""

  def __init__(self, mask=None, pay=1.0):
    self.info, self.pay = {} if mask is None else {ACTION_MASK: mask}, pay
    self.seeds, self.shown = [], np.zeros(3)

  def reset(self, *, seed):
    self.seeds.append(seed)
    self.rng, self.steps = np.random.default_rng(seed), 0
    return self._next(), self.info

  def step(self, action):
    reward, self.steps = self.pay * float(self.shown[action]), self.steps + 1
    return self._next(), reward, False, self.steps == 10, self.info

  def _next(self):
    self.shown[:] = np.arange(3) == self.rng.integers(3)
    return self.shown


def trained(env, steps, seed=0):
  agent = Agent(3, 3, OPTIONS, seed)
  return agent, [agent.train_step(env) for _ in range(steps)]


def same(a, b):
  return jax.tree.all(jax.tree.map(np.array_equal, a.params, b.params))


def constant(logits, value):
  """Weights that give these outputs for any observation of one number."""

  def layers(bias):
    return [{"kernel": np.zeros((1, len(bias)), np.float32), "bias": np.float32(bias)}]

  return {"policy": layers(logits), "value": layers([value])}


def test_a_mask_renormalises_and_passes_no_gradient():
  logits, mask = np.float32([2, 1, 0, -1]), np.array([1, 0, 1, 0], bool)
  logprobs = network.masked_logprobs(logits, mask)
  np.testing.assert_allclose(np.exp(logprobs), [0.8808, 0, 0.1192, 0], atol=1e-4)
  assert network.entropy(logprobs) == pytest.approx(0.3653, abs=1e-4)
  slope = jax.jit(jax.grad(lambda x: network.entropy(network.masked_logprobs(x, mask))))(logits)
  # dH/dl = -p (log p + H).
  np.testing.assert_allclose(slope, [-0.21, 0, 0.21, 0], atol=1e-4)
  assert slope[1] == slope[3] == 0


def test_actions_are_drawn_by_the_masked_probabilities():
  agent, rng = Agent(1, 4), np.random.default_rng(0)
  agent.params = constant([2, 1, 0, -1], 0)
  drawn = np.bincount([agent.act([0], [1, 0, 1, 0], rng) for _ in range(2000)], minlength=4)
  assert drawn[1] == drawn[3] == 0 and drawn[2] / 2000 == pytest.approx(0.1192, abs=0.02)
  assert (agent.act([0]), agent.act([0], [0, 0, 1, 1])) == (0, 2)


@pytest.mark.parametrize("terminated, expected", [(True, [0.5, 0]), (False, [1.5, 4])])
def test_only_a_cut_episode_is_bootstrapped(terminated, expected):
  # The errors are 0.5 + 0.5 * 2 - 1, and 2 - 2 plus, after a cut, 0.5 * 8.
  options = PpoOptions(discount=0.5, trace_decay=0.5, reward_scale=0.1)
  played = Trajectory(None, None, None, np.array([5.0, 20.0]), terminated, not terminated)
  advantages, targets = ppo.advantages_and_targets(played, np.array([1.0, 2.0, 8.0]), options)
  np.testing.assert_allclose(advantages, expected)
  np.testing.assert_allclose(targets, np.add(expected, [1, 2]))
  assert played.rewards.tolist() == [5, 20]


def test_the_loss_of_two_steps():
  batch = ppo.Transitions(
    observation=np.zeros((2, 1), np.float32),
    mask=np.array([[1, 1, 0], [1, 1, 1]], bool),
    action=np.array([0, 2]),
    old_logprob=np.log([1 / 4, 1 / 3]),
    advantage=np.array([1.0, -2.0]),
    value_target=np.array([3.0, 1.0]),
  )
  loss, metrics = jax.jit(ppo.loss, static_argnums=2)(constant([0, 0, 0], 1), batch, PpoOptions())
  # The ratios are 2, which is clipped to 1.2, and 1.
  assert loss == pytest.approx((-1.2 + 2) / 2 + 0.5 * (4 / 2) / 2 - 0.01 * math.log(6) / 2)
  assert (metrics["clip_high_fraction"], metrics["clip_low_fraction"]) == (0.5, 0)


def test_it_learns_and_its_first_ratio_is_one_under_a_mask():
  agent, metrics = trained(env := Matching(), 10)
  assert metrics[0]["reward"] < 0.5 and metrics[-1]["reward"] > 0.9
  assert metrics[0]["episodes"] == 6 and metrics[-1]["environment_steps"] == 640
  assert min(env.seeds) >= FIRST_TRAINING_SEED and len(set(env.seeds)) == 70
  assert agent.play(env, 0, greedy=True).rewards.sum() == 10

  played = agent.play(Matching([1, 0, 1]), 0)
  assert 1 not in played.actions and played.observations[:, 1].any()
  batch = jax.tree.map(jnp.asarray, ppo.transitions(agent.params, [played], OPTIONS))
  _, found = jax.jit(ppo.loss, static_argnums=2)(agent.params, batch, OPTIONS)
  assert found["ratio"] == pytest.approx(1, abs=1e-5)


def test_the_seed_decides_and_a_full_mask_changes_nothing():
  plain, _ = trained(Matching(), 2)
  assert same(plain, trained(Matching([1, 1, 1]), 2)[0])
  assert not same(plain, trained(Matching(), 2, seed=1)[0])


def test_a_stage_resumes_bit_for_bit(tmp_path):
  for steps in (1, 3):
    agent = Agent(3, 3, OPTIONS)
    stage = Stage(Workdir(tmp_path), "agent", steps, rl_lm.load_config("grpo"))
    train_agent(agent, stage, lambda _: Matching())
  unbroken, metrics = trained(Matching(), 3)
  assert same(agent, unbroken)
  lines = read_lines(tmp_path / "agent/metrics.jsonl")
  assert lines == [{"step": step, **own} for step, own in enumerate(metrics, 1)]
  load_agent(loaded := Agent(3, 3, OPTIONS), tmp_path)
  assert same(loaded, unbroken)
  with pytest.raises(UserError, match="no checkpoint of a stage 'other'"):
    load_agent(loaded, tmp_path, "other")
  with pytest.raises(UserError, match="holds only an agent"):
    Workdir(tmp_path).store.of_the_model()


def test_an_overflow_leaves_the_weights_alone():
  agent = Agent(3, 3, OPTIONS)
  with pytest.raises(RunError, match="not finite at step 1"):
    agent.train_step(Matching(pay=1e30))
  assert same(agent, Agent(3, 3, OPTIONS))


@pytest.mark.parametrize(
  "mistake, message",
  [
    (lambda a: a.play(Matching([0, 0, 0]), 0), "allows no action"),
    (lambda a: a.play(Matching([1, 1]), 0), r"shape \(3,\), not \(2,\)"),
    (lambda a: a.play(Matching(pay=math.nan), 0), "the reward nan"),
    (lambda a: a.act([1, 2]), "reads 3 numbers, but an observation has 2"),
    (lambda a: a.act({"x": 1}), "FlattenObservation"),
    (lambda a: a.act([0, math.inf, 0]), "not finite"),
    (lambda a: dataclasses.replace(OPTIONS, discount=1.5), "discount must be from 0 to 1"),
    (lambda a: dataclasses.replace(OPTIONS, minibatches=5), "multiple of its minibatches"),
  ],
)
def test_mistakes_are_named(mistake, message):
  with pytest.raises(UserError, match=message):
    mistake(Agent(3, 3, OPTIONS))
