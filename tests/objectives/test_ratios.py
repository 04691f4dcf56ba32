import numpy as np
from numpy.testing import assert_allclose

from rl_lm import objectives
from tests.objectives.packing import differentiate, pack


def test_gspo_has_the_value_and_gradient_of_the_geometric_mean(transform):
  episode = dict(logprob=np.array([0.1, -0.2, 0.4]) - 1, old_logprob=-1.0)
  stats, batch = pack([episode], "sequence_mean")
  objective = objectives.policy_objective(ratio=objectives.gspo_ratio)
  loss, _, gradient = transform(differentiate(objective))(stats, batch)
  assert_allclose(loss, -1.1052, atol=5e-5)
  assert_allclose(gradient.logprob[batch.mask], -1.1052 / 3, atol=5e-5)
