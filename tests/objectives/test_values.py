import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

from rl_lm.objectives import clipped_value_loss, expectile_loss, ilql_logits
from rl_lm.objectives.values import q_targets
from tests.objectives.packing import by_episode, pack


@pytest.mark.parametrize("clip, loss, slope", [(0.2, 0.045, 0), (0.5, 0.005, -0.1)])
def test_clipped_value_loss(clip, loss, slope, transform):
  differentiate = transform(jax.value_and_grad(clipped_value_loss, argnums=(0, 1, 2)))
  value, gradients = differentiate(*jnp.array([0.9, 0.5, 1]), clip)
  assert_allclose([value, *gradients], [loss, slope, 0, 0], atol=1e-6)


def test_expectile_loss(transform):
  value, target = jnp.zeros(2), jnp.array([0.5, -0.5])
  assert_allclose(transform(expectile_loss)(value, target), [0.175, 0.075], rtol=1e-6)
  assert not jax.vmap(jax.grad(expectile_loss, argnums=1))(value, target).any()


def test_ilql_decoding_does_not_depend_on_the_state_value(transform):
  q, value = jnp.array([[1.0, 0], [1, 0]]), jnp.array([0.0, 7])
  logits = transform(ilql_logits)(jnp.zeros((2, 2)), q, value, 2.0)
  assert_allclose(jax.nn.softmax(logits), [[0.8808, 0.1192]] * 2, atol=5e-5)


@pytest.mark.parametrize(
  ("trace_decay", "first"), [(None, [3, 4, 2]), (0.5, [2.625, 2.5, 2]), (1.0, [1.5, 1, 2])]
)
def test_q_targets_skip_observations_and_stop_at_the_episodes_end(trace_decay, first, transform):
  """The log-probs stand for values. The second episode follows at once, and ends the row."""
  mask = [True, False, True, True, False]
  episodes = [{"logprob": [9, 9, 4, 8, 9], "advantage": [1, 9, 0, 2, 9], "mask": mask}]
  stats, batch = pack([*episodes, {"logprob": [7], "advantage": -1.0}], shape=(1, 7))
  targets = transform(q_targets)(batch.advantage, stats.logprob, batch, 0.5, trace_decay)
  assert [x.tolist() for x in by_episode(targets, batch)] == [first, [-1]]
  assert not targets[~batch.mask].any()
