import jax
import numpy as np
import pytest

from rl_lm.errors import UserError
from rl_lm.rollout.embedders import Embedder
from rl_lm.training.run_ahead import RunAhead
from tests.helpers import tiny_decoder, tiny_run


def letter_counts(texts):
  assert len(set(texts)) == len(texts)
  return [[text.count("a"), text.count("b")] for text in texts]


@pytest.mark.parametrize("name", [letter_counts, f"{__name__}:letter_counts"])
def test_a_users_vectors_get_length_1_and_each_text_is_embedded_once(name):
  found = Embedder("key", name)(["aaabbbb", "b", "", "aaabbbb"], None)
  assert found.tolist() == [[0.6, 0.8], [0, 1], [0, 0], [0.6, 0.8]]


@pytest.mark.parametrize(
  ("name", "message"),
  [
    ("", "key is empty"),
    ("missing.py:embed", "key: cannot load"),
    (lambda texts: [1.0, 2.0], r"gave shape \(2,\) for 2 texts"),
    (lambda texts: [[1.0]], r"gave shape \(1, 1\) for 2 texts"),
    (lambda texts: [[1.0], [np.nan]], "NaN or infinity for 'b'"),
    (lambda texts: 1 / 0, "key failed: ZeroDivisionError"),
  ],
)
def test_a_bad_embedder_is_an_error(name, message):
  with pytest.raises(UserError, match=message):
    Embedder("key", name)(["a", "b"], None)


def test_the_policy_gives_the_mean_of_its_states_whatever_shares_the_row():
  run = tiny_run(tiny_decoder(max_position_embeddings=12), mesh=(2, 1, 1))
  texts = ["ab", "", "hello world", "hello world, cut", "abc"]
  # Causal attention by hand, on each text alone behind the end token.
  ids = np.array([[256, *run.tokenizer.encode(text.ljust(11)[:11])] for text in texts])

  def attend(q, k, v, layer, cache):
    return jax.nn.dot_product_attention(q, k, v, scale=1.0, is_causal=True), cache

  forward = jax.jit(lambda p: run.decoder.forward(p, ids, 0 * ids + np.arange(12), attend).hidden)
  states = np.asarray(forward(jax.device_get(run.params["policy"])))
  expected = np.array(
    [x[1 : len(t) + 1].mean(0) if t else x[0] for t, x in zip(texts, states, strict=True)]
  )
  assert run.embed(texts) == pytest.approx(expected, abs=1e-4)
  unit = Embedder("key", "policy")(texts, RunAhead(run, 1, None, ["policy"]))
  assert unit == pytest.approx(expected / np.linalg.norm(expected, axis=1)[:, None], abs=1e-4)
