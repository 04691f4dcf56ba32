import dataclasses

import numpy as np
import pytest

from rl_lm.config import changed, default_config
from rl_lm.objectives import policy_objective, supervised_objective
from rl_lm.objectives.reductions import REDUCTIONS
from rl_lm.objectives.rejection import rejection
from rl_lm.objectives.surrogates import reinforce_surrogate
from rl_lm.types import Outcome, Score
from tests.helpers import episode
from tests.objectives.packing import by_episode, differentiate, pack


def graded(tokens, reward, outcome):
  return dataclasses.replace(episode((1,), tokens), score=Score(reward, outcome=outcome))


GROUP = [
  graded([1], 0.6, Outcome.CORRECT),
  graded([2, 3], 0.9, Outcome.CORRECT),
  graded([2, 3], 0.9, Outcome.CORRECT),
  graded([4, 5, 6], 2.0, Outcome.WRONG),
  graded([7], None, None),
  graded([8], -1.0, Outcome.ABSTAIN),
]


@pytest.mark.parametrize(
  ("options", "kept"),
  [
    ({}, [0, 1, 2]),
    ({"unique": True}, [0, 1]),
    ({"best": 2}, [1, 2]),
    ({"best": 2, "unique": True}, [0, 1]),
    ({"accept": "threshold", "threshold": 0.9}, [1, 2, 3]),
    ({"accept": "threshold", "threshold": 3.0}, []),
    ({"accept": "all", "best": 1}, [3]),
    ({"accept": "all"}, [0, 1, 2, 3, 5]),
  ],
)
def test_what_is_kept(options, kept):
  for advantages in rejection(**options)([GROUP, GROUP]):
    factor = 9 / max(sum(len(GROUP[place].tokens) for place in kept), 1)
    for place, values in enumerate(advantages):
      np.testing.assert_allclose(values, factor * (place in kept), rtol=1e-6)


def test_a_reward_without_grades_is_correct_as_in_an_evaluation():
  scores = Score(0.49), Score(0.5), Score(0.2, unshaped=1.0), Score(1.0, unshaped=0.0)
  group = [dataclasses.replace(episode((1,), [2]), score=score) for score in scores]
  (advantages,) = rejection(config=changed(default_config(), {"eval.correct_at": 0.5}))([group])
  assert np.concatenate(advantages).tolist() == [0, 2, 2, 0]


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_the_loss_is_the_supervised_loss_of_the_kept_episodes(reduction):
  config = changed(default_config(), {"objective.reduction": reduction})
  scored = GROUP[:4]
  (advantages,) = rejection(config=config)([scored])
  rows = [{"logprob": -e.tokens / 3} for e in scored]
  everything = [row | {"advantage": a} for row, a in zip(rows, advantages, strict=True)]
  stats, batch = pack(everything, reduction)
  loss, _, gradient = differentiate(policy_objective(surrogate=reinforce_surrogate))(stats, batch)
  expected, _, _ = differentiate(supervised_objective())(*pack(rows[:3], reduction))
  np.testing.assert_allclose(loss, expected, rtol=1e-6)
  assert not by_episode(gradient.logprob, batch)[3].any()


@pytest.mark.parametrize("options", [{"accept": "right"}, {"best": -1}, {"threshold": np.nan}])
def test_bad_options_are_refused(options):
  with pytest.raises(ValueError, match=next(iter(options))):
    rejection(**options)
