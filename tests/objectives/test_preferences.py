import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rl_lm.objectives import bradley_terry_loss, dpo_loss, ipo_loss
from rl_lm.objectives.preferences import bradley_terry_objective, dpo_objective, ipo_objective
from rl_lm.types import NO_ID, Batch, Layout, TokenStats
from tests.objectives.packing import differentiate, means


def test_dpo(transform):
  chosen, rejected = jnp.array([1.0, 0]), jnp.array([-0.5, 0])
  assert_allclose(transform(dpo_loss)(chosen, rejected), [0.6210, np.log(2)], atol=5e-5)
  smoothed = transform(dpo_loss)(chosen, rejected, label_smoothing=0.1)
  assert_allclose(smoothed, [0.9 * 0.6210 + 0.1 * 0.7710, np.log(2)], atol=5e-5)


def test_ipo_on_sums_and_on_means(transform):
  losses = transform(ipo_loss)(jnp.array([1, 1 / 2]), jnp.array([-0.5, -0.5 / 4]))
  assert_allclose(losses, [12.25, 19.1406], atol=5e-5)


def test_bradley_terry_stays_finite_at_large_gaps(transform):
  losses = transform(bradley_terry_loss)(jnp.array([2.0, 1000]), jnp.array([0.5, 2000]))
  assert_allclose(losses, [0.2014, 1000], atol=5e-5)


def run(objective, *pairs):
  """Each pair is (first's values, second's, p). Values are both log-ratios and head outputs."""
  values, advantage = np.full((2, 1, 16), np.nan, np.float32)
  ids, end = np.full((1, 16), NO_ID), 0
  for k, (*sides, p) in enumerate(pairs):
    for side, own in enumerate(sides):
      at = 0, slice(end, end := end + len(own))
      values[at], ids[at], advantage[at] = own, 2 * k + side, (p - 0.5) * (-1) ** side
  mask = ~np.isnan(values)
  weight = np.where(mask, 1 / (2 * len(pairs)), np.nan)
  columns = {"reference_logprob": np.where(mask, -3.0, np.nan)}
  batch = Batch(ids, ids, Layout(ids, ids, ids), mask, weight, advantage, columns)
  stats = TokenStats(values - 3, np.where(mask, 0.7, np.nan), heads={"value": values})
  loss, metrics, gradient = jax.jit(differentiate(objective))(stats, batch)
  return loss, means(metrics), gradient


# The sums are 1 and -0.5, and the last values 0.75 and -0.75.
BETTER, WORSE = [0.25, 0.75], [0.25, 0, 0, -0.75]


@pytest.mark.parametrize(
  ("objective", "p", "expected"),
  [
    (dpo_objective(), 1, 0.6210),
    (dpo_objective(label_smoothing=0.1), 1, 0.6360),
    (dpo_objective(), 0.75, 0.6585),
    (ipo_objective(), 1, 19.1406),
    (ipo_objective(per_token=False), 1, 12.25),
    (ipo_objective(per_token=False), 0.75, 0.75 * 3.5**2 + 0.25 * 6.5**2),
    (bradley_terry_objective(), 1, 0.2014),
    (bradley_terry_objective(margin=1.5), 1, np.log(2)),
    (bradley_terry_objective(), 0.75, 0.5764),
  ],
)
def test_objectives_give_the_worked_values_whichever_side_is_first(objective, p, expected):
  loss, metrics, _ = run(objective, (BETTER, WORSE, p), (WORSE, BETTER, 1 - p))
  assert_allclose(loss, expected, atol=5e-5)
  assert metrics["accuracy"] == 1


def test_dpo_raises_every_chosen_token_and_lowers_every_rejected_one():
  _, metrics, gradient = run(dpo_objective(), (BETTER, WORSE, 1))
  pull = 0.1 / (1 + np.exp(0.15))
  assert_allclose(gradient.logprob[0], [-pull] * 2 + [pull] * 4 + [0] * 10, atol=1e-7)
  rewards = {"reward/chosen": 0.1, "reward/rejected": -0.05, "reward": 1}
  assert metrics == pytest.approx({"accuracy": 1, "margin": 0.15, "entropy": 0.7, **rewards})


def test_the_reward_model_reads_last_tokens_and_centring_pulls_both_down():
  loss, _, gradient = run(bradley_terry_objective(centring=0.1), ([9, 2], [9, 0.5], 1))
  assert_allclose(loss, 0.2014 + 0.1 * 2.5**2, atol=5e-5)
  assert_allclose(gradient.heads["value"][0, :4], [0, 0.5 - 0.1824, 0, 0.5 + 0.1824], atol=5e-5)


def test_accuracy_halves_equal_scores_and_leaves_out_tied_labels():
  _, metrics, _ = run(dpo_objective(), ([1], [1], 1), ([0], [1], 1), ([2], [1], 0.5))
  assert metrics["accuracy"] == 0.25


def test_a_pair_with_an_empty_side_has_no_loss():
  loss, _, gradient = run(dpo_objective(), (BETTER, [np.nan], 1), ([np.nan], WORSE, 1))
  assert loss == 0 and not gradient.logprob.any()


@pytest.mark.parametrize(
  ("make", "option", "value"),
  [
    (dpo_objective, "beta", 0),
    (dpo_objective, "label_smoothing", 0.5),
    (ipo_objective, "beta", np.inf),
    (bradley_terry_objective, "centring", -1),
  ],
)
def test_impossible_options_are_refused(make, option, value):
  with pytest.raises(ValueError, match=option):
    make(**{option: value})
