import dataclasses
import itertools
import json
import types

import numpy as np
import pytest

from rl_lm.errors import UserError
from rl_lm.main import main
from rl_lm.rewards import make_reward
from rl_lm.rollout.best_of_n import best_of_k, best_of_n
from rl_lm.rollout.scoring import score_groups
from rl_lm.types import Example, Score
from tests.commands.conftest import finished_project as finished_project
from tests.commands.conftest import varied
from tests.helpers import episode

RUN = types.SimpleNamespace(score=lambda reward, groups, count: score_groups(reward, groups))


def test_the_curve_is_the_mean_over_all_subsets():
  scores, rewards = np.array([1.0, 3, 3, -np.inf, 2, 1]), np.array([5.0, 0, 1, 7, 2, -1])
  for k in range(1, 7):
    winners = [
      max(subset, key=scores.__getitem__) for subset in itertools.combinations(range(6), k)
    ]
    assert best_of_k(scores, rewards, k) == pytest.approx(rewards[winners].mean())
  right = np.array([1.0] * 3 + [0] * 7)  # Picking by the grade is pass@k.
  assert best_of_k(right, right, 5) == pytest.approx(0.9167, abs=5e-5)


def choose(scorer, *groups):
  """Each group is what one request gives: for each sample, its text, reward and log-prob."""
  drawn = [
    [dataclasses.replace(episode((1,), [2], r, sampler_logprob=p), text=t) for t, r, p in group]
    for group in groups
  ]
  name = scorer if isinstance(scorer, str) else "own"
  collect = best_of_n(
    lambda examples, run: drawn, reward_named=lambda _: make_reward(scorer), n=3, scorer=name
  )
  (group,) = collect([Example("test:1", "prompt")], RUN)
  return group


GROUPS = (
  [("a", 1, -1), ("dd", 0, -2)],
  [("bbb", 0, -3), ("e", 0, -1)],
  [("cc", 1, -2), ("f", 1, -3)],
)


def test_the_scorer_chooses_and_the_reward_grades():
  def length(episodes):
    assert all(e.score.total is None for e in episodes)
    return [len(e.text) for e in episodes]

  first, second = choose(length, *GROUPS)
  assert (first.text, first.score, second.text) == ("bbb", Score(0), "dd")
  assert first.metrics == pytest.approx({"best_of_1": 2 / 3, "best_of_2": 1 / 3, "best_of_3": 0})
  assert [e.text for e in choose("likelihood", *GROUPS)] == ["a", "e"]


def test_a_candidate_that_the_scorer_fails_on_ranks_last(caplog):
  def shy(completions, **kwargs):
    return [-5 if text in "cc f" else None for text in completions]

  assert [e.text for e in choose(shy, *GROUPS)] == ["cc", "f"]
  assert "failed on 4 of 6" in caplog.text
  with pytest.raises(UserError, match="failed on every candidate"):
    choose(lambda completions, **kwargs: [None] * 3, *GROUPS)


def test_eval_and_sample_choose_by_a_users_function(
  finished_project, tmp_path, monkeypatch, capsys, caplog
):
  monkeypatch.chdir(finished_project)
  name = "tests.commands.conftest:varied"
  flags = ["--config=base.json", "--config.model.name=whole/hf", f"--config.reward.name={name}"]
  best = ["--config.eval.collector=best_of_n", f"--config.best_of_n.scorer={name}"]
  assert main(["--mode=eval", f"--workdir={tmp_path}", *flags, *best]) == 0
  after = json.loads((tmp_path / "eval.json").read_text())["after"]
  assert after["samples"] == 3 and "upper bound" in caplog.text
  assert after["best_of_1"] < after["best_of_4"] < after["best_of_8"]
  assert after["best_of_8"] == pytest.approx(after["reward"])

  capsys.readouterr()
  assert main(["--mode=sample", *flags, *best]) == 0
  lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
  assert np.mean(varied([line["completion"] for line in lines])) == pytest.approx(after["reward"])
  assert lines[0].keys() == {"prompt", "completion", "answer", "truncated"}
  assert main(["--mode=sample", *flags, best[0], "--config.best_of_n.scorer=maths"]) == 2
  assert "best_of_n.scorer" in capsys.readouterr().err
  assert main(["--mode=sample", *flags, best[0], "--config.eval.temperature=0"]) == 2
  assert "the same candidate" in capsys.readouterr().err
