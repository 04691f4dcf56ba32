import jax.numpy as jnp
import numpy as np
import pytest

from rl_lm.sampling.logits import SamplingParams, draw, sampling_logprobs


def distribution(probs, **options):
  return np.exp(
    sampling_logprobs(jnp.log(jnp.atleast_2d(jnp.array(probs))), SamplingParams(1, **options))
  )


@pytest.mark.parametrize(
  ("options", "expected"),
  [
    ({}, [0.3, 0.5, 0.2]),
    ({"temperature": 0.0}, [0, 1, 0]),
    ({"temperature": 0.5}, [9 / 38, 25 / 38, 4 / 38]),
    ({"top_k": 2}, [0.375, 0.625, 0]),
    ({"top_k": 9}, [0.3, 0.5, 0.2]),
    ({"top_p": 0.49}, [0, 1, 0]),
    ({"top_p": 0.51}, [0.375, 0.625, 0]),
    ({"top_p": 0.81}, [0.3, 0.5, 0.2]),
    ({"top_k": 2, "top_p": 0.6}, [0, 1, 0]),
  ],
)
def test_worked_distributions(options, expected):
  np.testing.assert_allclose(distribution([0.3, 0.5, 0.2], **options)[0], expected, atol=1e-6)


def test_temperature_is_in_the_logprob():
  logprobs = sampling_logprobs(jnp.array([[1.0, 0.0]]), SamplingParams(1, temperature=0.5))
  assert logprobs[0, 0] == pytest.approx(-0.1269, abs=1e-4)


@pytest.mark.parametrize("top_p", [0.05, 0.5, 0.95])
def test_top_p_keeps_what_a_sort_would(top_p):
  probs = np.random.default_rng(0).dirichlet(np.full(300, 0.3), 50)
  ordered = -np.sort(-probs)
  least = ordered[np.arange(50), (ordered.cumsum(1) < top_p).sum(1)]
  np.testing.assert_array_equal(distribution(probs, top_p=top_p) > 0, probs >= least[:, None])


def test_draws_follow_the_distribution_across_blocks():
  tokens, chances, count = [1, 127, 128, 299], np.array([0.1, 0.2, 0.3, 0.4]), 20_000
  probs = np.zeros((count, 300), np.float32)
  probs[:, tokens] = chances
  uniforms = np.random.default_rng(0).random((count, 2), np.float32)
  uniforms[:2] = [[0, 0], [1 - 2**-24] * 2]
  drawn, times = np.unique(draw(probs, uniforms), return_counts=True)
  assert drawn.tolist() == tokens
  np.testing.assert_allclose(times / count, chances, atol=4 * 0.5 / np.sqrt(count))
