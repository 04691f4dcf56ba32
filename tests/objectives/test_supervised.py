import numpy as np
from numpy.testing import assert_allclose

from rl_lm.objectives import supervised_objective
from tests.objectives.packing import differentiate, pack


def test_negative_log_likelihood_from_a_batch_without_columns(transform):
  stats, batch = pack([dict(logprob=[-1.0, -1.0, -1.0]), dict(logprob=[-4.0])])
  batch = batch._replace(columns={}, advantage=np.full_like(batch.advantage, np.nan))
  objective = supervised_objective()
  loss, metrics, gradient = transform(differentiate(objective))(stats, batch)
  assert (loss, metrics) == (1.75, {"nll": (7, 4)})
  assert_allclose(gradient.logprob, batch.mask * -0.25)
  assert objective.needs_zero_advantages and not objective.needs_old
