import numpy as np
import pytest

from rl_lm.config import default_config
from rl_lm.errors import UserError
from rl_lm.recipes.hesitation import with_abstentions
from rl_lm.rewards import ABSTENTION
from rl_lm.rewards.outcomes import read_tags
from rl_lm.types import Example, Outcome


def taught(levels, rates, answer_format="free"):
  config = default_config()
  config.supervised.abstain_rates, config.reward.answer_format = rates, answer_format
  examples = [Example("a:1", "Q", "42", {"level": level}) for level in levels]
  return [example.answer for example in with_abstentions(examples, config)]


def test_each_level_abstains_at_its_rate_in_numerical_order():
  answers = taught(["Level 10", "Level 2", "Level 9"] * 2000, (0.0, 0.2, 0.7))
  shares = (np.reshape(answers, (-1, 3)) == ABSTENTION).mean(0)
  assert shares == pytest.approx([0.7, 0.0, 0.2], abs=0.03)


def test_what_is_taught_is_well_formed_under_tags():
  assert [read_tags(text) for text in taught([1, 2], (0.0, 1.0), "tags")] == ["42", Outcome.ABSTAIN]


@pytest.mark.parametrize("levels", [["easy", "hard"], [1, 2, 3], [1, 2, None]])
def test_levels_that_do_not_fit_the_rates_are_refused(levels):
  with pytest.raises(UserError, match="numbered levels"):
    taught(levels, (0.1, 0.2))
