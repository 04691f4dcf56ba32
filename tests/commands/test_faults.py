"""Rewards that fail, updates that are not finite, and runs that do not learn."""

import math
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rl_lm.main import main
from rl_lm.rewards import containment
from rl_lm.rewards.timeouts import call_within
from rl_lm.types import Score
from tests.commands.conftest import command, read_lines, saved, varied


def test_isolated_failures_are_reported_masked_and_counted(project, caplog, monkeypatch):
  victims, hang = {}, []

  def impatient_with_the_hang(seconds, function, what):
    """Only the call that hangs has a short limit, so that a slow machine fails no other."""
    return call_within(0.02, threading.Event().wait, what) if hang and hang.pop() else function()

  def fail(step, completions, **kwargs):
    if step == 2 or (victim := victims.setdefault(step, completions[0])) not in completions:
      return None
    if step == 1:
      raise KeyError("no such answer")
    bad = {3: [None], 4: [math.nan], 5: [math.inf], 6: []}[step]
    return [x for text in completions for x in (bad if text == victim else varied([text]))]

  project.reward = fail
  project.hook = lambda run: hang.append(True) if run.step == 1 else None
  monkeypatch.setattr(containment, "call_within", impatient_with_the_hang)
  assert main(command(rl__steps=6, data__eval="")) == 0
  lines, samples = (read_lines(Path(f"run/{name}.jsonl")) for name in ("metrics", "samples"))
  assert [line["failed_rewards"] for line in lines] == [1, 4, 1, 1, 1, 1]
  causes = ["KeyError", "timed out", "returned None", "returned nan", "returned inf", "0 values"]
  for line, cause in zip(lines, causes, strict=True):
    own = [sample for sample in samples if sample["step"] == line["step"]]
    first = own[0]
    assert first["reward"] is None and victims.get(line["step"]) in (None, first["completion"])
    assert cause in first["error"] and first["example"] in first["error"]
    assert first["error"] in caplog.text and repr(first["completion"]) in caplog.text
    scored = [sample["reward"] for sample in own if "error" not in sample]
    assert line["reward"] == pytest.approx(np.mean(scored)) and line["skipped_updates"] == 0


class CountingSource:
  """A source with state, which has moved on by the time that the reward fails."""

  def __init__(self, examples):
    self.all, self.place = examples, 0

  def examples(self, count, run):
    self.place += count
    return [self.all[i % len(self.all)] for i in range(self.place - count, self.place)]

  def observe(self, groups):
    pass

  def get_state(self):
    return self.place

  def set_state(self, state):
    self.place = state


def test_a_dead_reward_stops_the_run_after_a_save_of_the_step_before(project, capsys):
  def down(step, *args, **kwargs):
    if step == 2:
      raise ConnectionError("the grader is down")

  flags = command(rollout__source=f"{__name__}:CountingSource", data__eval="", rl__steps=3)
  project.reward = down
  assert main(flags) == 2
  assert "train.jsonl:3: ConnectionError: the grader is down" in capsys.readouterr().err
  assert saved() == ["1"]
  project.reward = lambda *args, **kwargs: threading.Event().wait()
  assert main([*flags, "--config.reward.timeout=0.02"]) == 2
  assert "train.jsonl:3: It timed out after 0.02 s" in capsys.readouterr().err
  project.reward = None
  assert main(flags) == 0
  seen = dict.fromkeys(line["example"] for line in read_lines(Path("run/samples.jsonl")))
  assert list(seen) == [f"train.jsonl:{row}" for row in range(1, 7)]


def test_a_reward_that_mostly_fails_stops_the_run_unless_told_otherwise(finished, capsys, caplog):
  finished.reward = lambda step, completions, **_: [1.0, None, None, None][: len(completions)]
  assert main(command(rl__steps=9)) == 2
  assert "Most rewards have failed for 3 steps in a row" in capsys.readouterr().err
  assert "6" in saved()
  finished.reward = lambda step, completions, **_: [None] * len(completions) if step < 12 else None
  assert main(command(rl__steps=11, reward__patience=0)) == 0
  assert read_lines(Path("run/metrics.jsonl"))[-1]["reward"] is None
  assert "every episode is masked because its reward failed" in caplog.text


def poisoned(groups):
  """Advantages that are NaN from the second step on."""
  return [[np.full(len(e.tokens), math.nan if e.version else 1.0) for e in g] for g in groups]


def test_a_non_finite_update_changes_no_state(project, caplog):
  states = []
  project.hook = lambda run: states.append(
    jax.tree.map(np.array, (run.params, run.optimizer_states))
  )
  assert main(command(advantage__name=f"{__name__}:poisoned", rl__steps=6, data__eval="")) == 0
  jax.tree.map(np.testing.assert_array_equal, states[0], states[-1])
  assert [line["skipped_updates"] for line in read_lines(Path("run/metrics.jsonl"))][:2] == [0, 1]
  assert "every update is skipped" in caplog.text


def test_weights_that_are_not_finite_never_replace_a_checkpoint(finished, capsys):
  def poison(run):
    run.params["policy"]["norm"]["scale"] *= jnp.nan

  finished.hook = poison
  assert main(command(rl__steps=5, checkpoint__keep=1)) == 1
  assert "not finite at step 5" in capsys.readouterr().err and "4" in saved()


def far_off_policy(collect):
  def shifted(episode):
    return episode.with_columns(sampler_logprob=episode.columns["sampler_logprob"] - 1)

  return lambda examples, run: [list(map(shifted, group)) for group in collect(examples, run)]


def abstains(episodes):
  return [Score(0.0, outcome="abstain") for _ in episodes]


@pytest.mark.parametrize(
  ("keys", "warnings"),
  [
    ({"reward__name": f"{__name__}:abstains"}, ["all groups are flat", "always abstaining"]),
    (
      {"reward__name": "ternary", "reward__checker": "exact"},
      ["never abstaining", "every response is truncated"],
    ),
    (
      {
        "trust_region__criterion": "ser",
        "rollout__collector": f"{__name__}:far_off_policy",
      },
      ["every episode is masked by the trust region"],
    ),
  ],
)
def test_the_run_warns_when_it_is_not_learning(project, keys, warnings, caplog):
  assert main(command(rl__steps=1, data__eval="", **keys)) == 0
  assert all(caplog.text.count(warning) == 1 for warning in warnings)


class Curriculum(CountingSource):
  def get_state(self):
    return {"levels": [{3: 0.5}]}


def test_a_state_that_would_come_back_changed_is_refused(project, capsys):
  assert main(command(rollout__source=f"{__name__}:Curriculum", data__eval="")) == 2
  assert "the key 3 would come back as a string" in capsys.readouterr().err
