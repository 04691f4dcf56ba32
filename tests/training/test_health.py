import types

from rl_lm.config import default_config
from rl_lm.training.best import Best
from rl_lm.training.health import WarnIfNotLearning


def warned_steps(caplog, lines, config=None):
  hook = WarnIfNotLearning(config or default_config())
  caplog.clear()
  for step, line in enumerate(lines, 1):
    hook(types.SimpleNamespace(step=step), line)
  return [record.args[0] for record in caplog.records]


def test_only_a_lasting_symptom_warns_and_then_seldom(caplog):
  flat, sound = {"flat_groups": 1.0}, {"flat_groups": 0.9}
  assert warned_steps(caplog, ([flat] * 4 + [sound]) * 9) == []
  assert warned_steps(caplog, [sound] + [flat] * 99) == [6, 51]
  assert warned_steps(caplog, [{"acceptance": 0.0}, {}] * 5) == [9]


def test_truncation_that_was_asked_for_is_no_symptom(caplog):
  config = default_config()
  config.rollout.ignore_eos = True
  assert warned_steps(caplog, [{"truncated": 1.0}] * 9, config) == []


def test_the_best_is_by_validation_if_there_is_any_and_else_by_mean_training_reward():
  config, by_training, by_validation = default_config(), Best(), Best()
  config.checkpoint.every = 2
  rewards = [(4, None), (4, 0.1), (0, 0.5), (7, None), (1, 0.5), (2, 0.2)]
  for best, config.data.validation in ((by_training, ""), (by_validation, "v.csv")):
    for step, (training, validation) in enumerate(rewards, 1):
      metrics = {"reward": training} | ({"eval/v/reward": validation} if validation else {})
      best.offer(step, metrics, step % 2 == 0, config)
  assert (by_training.step, by_training.reward) == (2, 4)
  assert (by_validation.step, by_validation.reward) == (3, 0.5)


def test_no_advantage_warns_only_if_nothing_else_trains_or_explains_it(caplog):
  idle = {"with_advantage": 0.0, "grad_norm": 0.0}
  assert warned_steps(caplog, [idle] * 5) == [5]
  assert warned_steps(caplog, [idle | {"flat_groups": 1.0}] * 5) == [5]
  assert warned_steps(caplog, [idle | {"grad_norm": 0.3}] * 5) == []
