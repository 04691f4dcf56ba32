import dataclasses
import functools
import json
import math
import types
from pathlib import Path

import jax
import numpy as np
import pytest

import rl_lm
from rl_lm.config import changed
from rl_lm.errors import UserError
from rl_lm.main import main
from rl_lm.objectives import policy_objective
from rl_lm.recipes.clip_entropy import RandomReward, TargetEntropy
from rl_lm.types import Tally
from tests.commands.conftest import command, read_lines, small_config
from tests.helpers import episode
from tests.objectives.packing import differentiate, means, pack

INF = math.inf
ONE_UPDATE, STALE = {"rl.minibatches": 1, "rl.epochs": 1}, {"rollout.max_staleness": 1}


def ascent(rows, low, high):
  """The objective's gradient in each one-token episode's log-prob, unweighted, and the metrics."""
  stats, batch = pack(
    [dict(logprob=[np.log(new)], old_logprob=np.log(old), advantage=a) for old, new, a in rows]
  )
  _, metrics, gradient = differentiate(policy_objective(clip_low=low, clip_high=high))(stats, batch)
  places = np.arange(len(rows))
  return -len(rows) * np.asarray(gradient.logprob)[places % 4, 1 + places // 4], means(metrics)


def test_each_clip_removes_the_gradient_on_its_own_side_only():
  rows = [(0.5, 0.65, 1), (0.5, 0.35, 1), (0.5, 0.65, -1), (0.5, 0.35, -1), (0.5, 0.65, 0)]
  gradient, metrics = ascent(rows, 0.2, 0.2)
  assert gradient == pytest.approx([0, 0.7, -1.3, 0, 0], abs=1e-6)
  assert (metrics["clip_low_fraction"], metrics["clip_high_fraction"]) == (0.2, 0.2)
  gradient, metrics = ascent(rows, 0.2, INF)
  assert gradient == pytest.approx([1.3, 0.7, -1.3, 0, 0], abs=1e-6)
  assert (metrics["clip_low_fraction"], metrics["clip_high_fraction"]) == (0.2, 0)


@pytest.mark.parametrize(
  ("low", "high", "direction", "entropy_change"),
  [
    (1, INF, (0, 0, 0, 0), 0),
    (0.2, INF, (-0.014, -0.004, 0.0192, -0.0012), 0.006094),
    (1, 0.2, (0.021, 0.006, 0.0012, -0.0282), -0.009822),
    (0.2, 0.2, (0.007, 0.002, 0.0204, -0.0294), -0.003727),
  ],
)
def test_under_a_random_sign_the_lower_clip_raises_entropy_and_the_upper_lowers_it(
  low, high, direction, entropy_change
):
  old, new = np.array([0.7, 0.2, 0.06, 0.04]), np.array([0.7, 0.2, 0.04, 0.06])
  rows = [(*pair, sign) for sign in (1, -1) for pair in zip(old, new, strict=True)]
  by_logprob = old * ascent(rows, low, high)[0].reshape(2, 4).mean(axis=0)
  by_logit = by_logprob - new * by_logprob.sum()
  assert by_logit == pytest.approx(direction, abs=1e-6)
  slope = jax.grad(lambda z: jax.scipy.special.entr(jax.nn.softmax(z)).sum())(np.log(new))
  assert float(slope @ by_logit) == pytest.approx(entropy_change, abs=1e-6)


def test_the_variants_set_the_widths_and_combine():
  def widths(name):
    objective = rl_lm.load_config(name).objective
    return objective.clip_low, objective.clip_high

  assert widths("clip_entropy") == widths("clip_entropy:preserving_target") == (0.15, INF)
  assert widths("clip_entropy:symmetric") == widths("clip_entropy:random") == (0.2, 0.2)
  assert widths("clip_entropy:dapo_tiny") == (0.2, 0.28)
  declared = rl_lm.load_config("clip_entropy:target").target_entropy.to_dict()
  assert TargetEntropy(**declared) == TargetEntropy()
  with pytest.raises(UserError, match="Did you mean 'symmetric'"):
    widths("clip_entropy:symetric")
  with pytest.raises(UserError, match="sets the widths twice"):
    widths("clip_entropy:dapo_symmetric")


def seeded(count, step=0):
  same = episode([1], [2])
  return [dataclasses.replace(same, seed=(0, 2, step, 0, sample)) for sample in range(count)]


def test_random_rewards_have_their_distribution_and_follow_from_the_responses_seed_alone():
  coin, normal = RandomReward(probability=0.3), RandomReward(distribution="normal")
  flips, draws = coin(seeded(2000)), normal(seeded(2000))
  assert set(flips) == {0, 1} and np.mean(flips) == pytest.approx(0.3, abs=0.03)
  assert (np.mean(draws), np.std(draws)) == pytest.approx((0, 1), abs=0.06)
  assert not set(draws) & set(normal(seeded(2000, step=1)))
  # Another text, another group and another host's share change nothing.
  assert normal([dataclasses.replace(seeded(8)[7], text="other")]) == [draws[7]]
  # The sampler draws the tokens from the same seed.
  assert draws[0] != np.random.default_rng(seeded(1)[0].seed).standard_normal()
  assert len(set(normal([episode([1], [2])] * 5))) == 5


def control(hook, entropies, start=(0.2, 0.2)):
  run = types.SimpleNamespace(coefficients=dict(clip_low=start[0], clip_high=start[1]))
  logs = [hook(run, {"entropy": entropy}) for entropy in entropies]
  return [log["target_entropy/push"] for log in logs], tuple(run.coefficients.values())


def test_the_controller_follows_its_rule():
  options = dict(gain=2.0, integral_gain=0.5, narrowest=0.05, widest=0.8)
  pushes, widths = control(TargetEntropy(target=2.0, **options), [1.6])
  assert pushes == pytest.approx([0.5]) and widths == pytest.approx((0.1, 0.4))
  pushes, widths = control(TargetEntropy(**options), [2.0, 2.4, 2.4, 2.0])
  assert pushes == pytest.approx([0, -0.5, -0.6, -0.2])
  assert widths == pytest.approx((0.2 * 4**0.2, 0.2 / 4**0.2))
  assert control(TargetEntropy(**options), [2.0], (0.15, INF))[1] == pytest.approx((0.15, 0.8))


@pytest.mark.parametrize(("entropy", "widths"), [(0.96, (0.02, 2)), (1.04, (2, 0.02))])
def test_a_target_out_of_reach_stops_at_the_bounds_and_winds_nothing_up(entropy, widths):
  assert control(TargetEntropy(target=1.0), [entropy] * 500)[1] == pytest.approx(widths)
  soon, late = (control(TargetEntropy(target=1.0), [entropy] * n + [1.0])[0] for n in (40, 500))
  assert abs(soon[-1]) == abs(late[-1]) == pytest.approx(0.6)


def test_the_controller_waits_out_a_step_without_entropy_and_needs_widths():
  hook, run = TargetEntropy(), types.SimpleNamespace(coefficients=dict(clip_low=1, clip_high=1))
  assert not any(hook(run, m) for m in ({}, {"entropy": math.nan}, {"entropy": 0.0}))
  assert hook(run, {"entropy": 0.5})["target_entropy/target"] == 0.5
  with pytest.raises(UserError, match="clip_low and clip_high"):
    hook(types.SimpleNamespace(coefficients={}), {"entropy": 0.5})


@pytest.mark.parametrize(
  ("keys", "message"),
  [
    ({"random.distribution": "uniform"}, "bernoulli or normal"),
    ({"random.probability": 1.0}, "above 0 and below 1"),
    ({"random.distribution": "normal", "random.probability": 0.3}, "Only random.distribution"),
    ({"target_entropy.target": -1.0}, "target is -1.0, but must be at least 0"),
    ({"target_entropy.gain": 0.0, "target_entropy.integral_gain": 0.0}, "Raise one"),
    ({"target_entropy.widest": INF}, "narrowest < widest < inf"),
    ({"objective.clip_low": 3e-4}, "below target_entropy.narrowest"),
    ({"objective.surrogate": "cispo"}, "cispo ignores"),
    (ONE_UPDATE, "nothing is ever clipped"),
    (ONE_UPDATE | STALE | {"objective.correction": "truncated_importance"}, "ever clipped"),
  ],
)
def test_bad_options_are_refused_before_anything_is_read(keys, message, tmp_path):
  with pytest.raises(UserError, match=message):
    rl_lm.train(changed(rl_lm.load_config("clip_entropy:random_target"), keys), tmp_path)


def test_the_controller_accepts_one_update_on_a_stale_batch():
  config = changed(rl_lm.load_config("clip_entropy:target"), ONE_UPDATE | STALE)
  assert control(TargetEntropy(config=config), [1.0])[0] == [0]


def test_an_infinite_width_survives_flags_files_and_a_resume(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  config = changed(small_config(Path()), {"rl.epochs": 3, "data.eval": ""})
  Path("base.json").write_text(json.dumps(config.to_dict()))
  assert main(command(objective__clip_low=0.15, objective__clip_high="inf", rl__steps=1)) == 0
  assert main(["--config=run/config.json", "--workdir=run", "--config.rl.steps=2"]) == 0

  strict = json.loads(Path("run/config.json").read_text(), parse_constant=pytest.fail)
  record = json.loads(Path("run/checkpoints/rl/2/record.json").read_text())
  assert strict["objective"]["clip_high"] == record["coefficients"]["clip_high"] == INF
  for line in read_lines(Path("run/metrics.jsonl")):
    assert line["clip_low_fraction"] > 0 == line["clip_high_fraction"]
    assert None not in line.values() and line["grad_norm"] > 0
  assert "Infinity" in Path("run/report.html").read_text()


def test_moved_widths_reach_the_loss_without_a_new_trace_and_resume_exactly(tmp_path):
  keys = {
    "reward.name": "random",
    "random.distribution": "normal",
    "rl": {"steps": 4, "epochs": 3, "hooks": ("target_entropy",)},
    "target_entropy.gain": 40.0,
    "rollout.max_staleness": 1,
  }
  config = changed(small_config(tmp_path), keys)
  plain, traced = policy_objective(), []

  def loss(stats, batch, coefficients):
    traced.append(batch.mask.shape)
    value, metrics = plain.loss(stats, batch, coefficients)
    return value, metrics | {name: Tally(width, 1) for name, width in coefficients.items()}

  train = functools.partial(rl_lm.train, objective=dataclasses.replace(plain, loss=loss))
  train(config, whole := tmp_path / "whole")
  assert len(traced) == len(set(traced))
  train(changed(config, {"rl.steps": 3}), broken := tmp_path / "broken")
  train(config, broken)

  for name in ("hf/model.safetensors", "samples.jsonl"):
    assert (broken / name).read_bytes() == (whole / name).read_bytes()
  lines = read_lines(whole / "metrics.jsonl")
  assert read_lines(broken / "metrics.jsonl") == lines
  for name in ("clip_low", "clip_high"):
    chosen = [line[f"target_entropy/{name}"] for line in lines]
    assert len(set(chosen)) > 2
    assert [line[name] for line in lines] == pytest.approx([0.2, *chosen[:-1]])
  assert len({sample["reward"] for sample in read_lines(whole / "samples.jsonl")}) == 4 * 2 * 4
