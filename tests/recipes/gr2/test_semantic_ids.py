import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ml_collections import ConfigDict

from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands import names
from rl_lm.errors import UserError
from rl_lm.model.vocabulary import with_tokens
from rl_lm.recipes.gr2 import rq_vae, semantic_ids
from rl_lm.recipes.gr2.catalog import Catalog, History, Item
from rl_lm.recipes.gr2.semantic_ids import IdOptions, ids_of_run, make_ids, with_random_last
from tests.helpers import tiny_card

CATALOG = Catalog(Item(f"i{n}", str(n)) for n in range(24))
SMALL = dict(levels=3, codes=8, hidden=16, latent=4, steps=60, embedder=f"{__name__}:clustered")


def clustered(texts):
  """Item n lies in cluster n % 4."""
  noise = np.random.default_rng(0).normal(0, 0.05, (len(texts), 4))
  return np.eye(4)[[int(text) % 4 for text in texts]] + noise


def test_quantising_a_worked_vector():
  books = jnp.array([[[1, 0], [0, 1]], [[0, 0.25], [-0.25, 0]]])

  def losses(h, books):
    return rq_vae.quantisation_losses(rq_vae.quantise(h, books))

  h = jnp.array([[0.9, 0.2]])
  found = rq_vae.quantise(h, books)
  assert found.codes.tolist() == [[0], [0]]
  np.testing.assert_allclose(h - found.entries.sum(0), [[-0.1, -0.05]], atol=1e-6)
  np.testing.assert_allclose(losses(h, books), [0.0625, 0.0625], atol=1e-6)
  # The gaps are (-0.1, 0.2) and (-0.1, -0.05). Each loss moves one side only.
  (d_h, d_books), (c_h, c_books) = jax.jit(jax.jacrev(losses, (0, 1)))(h, books)
  np.testing.assert_allclose(d_books[:, 0], [[0.2, -0.4], [0.2, 0.1]], atol=1e-6)
  np.testing.assert_allclose(c_h, [[-0.4, 0.3]], atol=1e-6)
  assert not d_h.any() and not c_books.any()


def test_the_moving_average_leaves_an_unused_entry():
  book = rq_vae.Codebook(np.eye(2), np.array([1.0, 0.0]), np.zeros(2, int))
  new = jax.jit(rq_vae.moving_average)(book, np.array([0, 0]), np.array([[1, 0.2], [1, 0.4]]), 0.9)
  np.testing.assert_allclose(new.counts, [1.1, 0], atol=1e-6)
  np.testing.assert_allclose(new.entries, [[1, 0.06 / 1.1], [0, 1]], atol=1e-6)


def test_dead_entries_take_the_worst_residuals_one_each():
  book = rq_vae.Codebook(
    np.array([[0.0], [7], [8], [9], [6]]), np.full(5, 0.5), np.r_[5, 2, 1, 2, 2]
  )
  new = jax.jit(rq_vae.reset_dead)(book, np.array([0, 0]), np.array([[1.0], [-2]]), 3)
  assert new.entries[:, 0].tolist() == [0, -2, 8, 1, 6]  # The last waits for another batch.
  assert new.idle.tolist() == [0, 0, 2, 0, 3] and new.counts.tolist() == [0.5, 1, 0.5, 1, 0.5]


@pytest.mark.parametrize(("picks", "value"), [("0011", 1), ("0001", 1.25), ("0000", 2)])
def test_diversity(picks, value):
  entries = 3 * np.eye(2)
  found = jax.jit(rq_vae.diversity_loss)(entries[list(map(int, picks))], entries)
  assert found == pytest.approx(value)


def test_contrastive():
  # The cosines are (0.6, 0.8) and (0.8, 0.6), over a temperature of 0.1.
  found = jax.jit(rq_vae.contrastive_loss)(2 * np.eye(2), np.array([[3.0, 4], [4, 3]]))
  assert found == pytest.approx(np.log(1 + np.e**2), rel=1e-5)


def test_the_last_level_is_drawn_without_replacement():
  codes = np.array([[0, 0]] * 4 + [[1, 0]])
  drawn = with_random_last(codes, 4, seed=0)
  assert sorted(drawn[:4, 1]) == [0, 1, 2, 3] and (drawn[:, 0] == codes[:, 0]).all()
  assert semantic_ids.unique_share(codes) == 0.4
  with pytest.raises(UserError, match="4 items share all codes but the last"):
    with_random_last(codes, 3, seed=0)


def test_like_items_begin_alike_and_the_workdir_keeps_their_ids(tmp_path, monkeypatch):
  config = ConfigDict({"seed": 0, "model": {"name": "scratch"}, "semantic_ids": SMALL})
  ids = ids_of_run(config, Workdir(tmp_path / "a"), CATALOG)
  assert len(set(ids)) == 24
  first = [text.split("><")[1] for text in ids]
  assert all(m % 4 == n % 4 for m in range(24) for n in range(24) if first[m] == first[n])
  assert {f"<{token}>" for text in ids for token in text[1:-1].split("><")} <= {
    *names.seam(config, "model.new_tokens", "semantic_ids")
  }
  monkeypatch.delattr(semantic_ids, "make_ids")
  assert ids_of_run(config, Workdir(tmp_path / "a"), CATALOG) == ids
  config.semantic_ids.file = str(tmp_path / "a/semantic_ids.json")
  assert ids_of_run(config, Workdir(tmp_path / "b"), Catalog(CATALOG.items[::-1])) == ids[::-1]
  with pytest.raises(UserError, match="has None for the item 'new'"):
    ids_of_run(config, Workdir(tmp_path / "c"), Catalog([Item("new", "x")]))


def test_a_model_that_knows_ids_gets_no_new_ones(tmp_path):
  with_tokens(tiny_card(), [semantic_ids.BEGIN]).save(tmp_path / "hf")
  config = ConfigDict({"seed": 0, "model": {"name": str(tmp_path / "hf")}, "semantic_ids": SMALL})
  with pytest.raises(UserError, match=r"other meanings\. Set semantic_ids\.file"):
    ids_of_run(config, Workdir(tmp_path / "run"), CATALOG)


def test_the_contrastive_loss_brings_items_that_are_chosen_together_under_one_code():
  histories = [History("u", (n, n + 1, n)) for n in range(0, 24, 2)]  # Clusters 0 and 1, 2 and 3.
  options = IdOptions(**SMALL | dict(levels=5, codes=2, random_last=False, ema_decay=0.0))
  options = dataclasses.replace(options, contrastive=5.0, diversity=0.1, learning_rate=0.01)
  codes, _ = make_ids(CATALOG, options, 0, histories)
  assert codes[:, 0].tolist() in ([0, 0, 1, 1] * 6, [1, 1, 0, 0] * 6)


@pytest.mark.parametrize(
  ("options", "message"),
  [
    ({"levels": 1}, "semantic_ids.levels is 1, but must be at least 2"),
    ({"ema_decay": 1}, "below 1"),
    ({"codes": 2.5}, "a value such as 256"),
    ({"level": 3}, "Did you mean 'levels'"),
    ({"levels": 2, "codes": 4}, "cannot name 24 items"),
    ({"embedder": "policy"}, "cannot be the policy"),
    (SMALL | {"contrastive": 1}, "needs pairs"),
  ],
)
def test_bad_options_are_refused(options, message):
  with pytest.raises(UserError, match=message):
    make_ids(CATALOG, IdOptions.of(ConfigDict({"semantic_ids": options})))
