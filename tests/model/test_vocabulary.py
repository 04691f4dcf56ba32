import dataclasses
import shutil

import jax
import numpy as np
import pytest

import rl_lm
from rl_lm.commands import models
from rl_lm.errors import UserError
from rl_lm.model.card import ModelCard
from rl_lm.model.decoder import Decoder
from rl_lm.model.vocabulary import with_tokens
from rl_lm.model.weights import save_weights
from tests.commands.conftest import small_config
from tests.helpers import oracle, plain_logits, random_params


def tokens():
  return ["<x_0>", "<x_1>", "a", "<x_0>"]


def saved_base(folder, **changes):
  card = ModelCard.from_scratch(1, 16, 2)
  card = dataclasses.replace(card, config={**card.config, **changes})
  params = random_params(Decoder(card.arch))
  params["embed"]["embedding"] += 1
  card.save(folder / "base")
  save_weights(folder / "base", params)
  config = small_config(folder)
  config.model.update(name=str(folder / "base"), new_tokens=f"{__name__}:tokens")
  return config, params


@pytest.mark.parametrize(("stored", "grown"), [(257, 320), (264, 264)])
def test_old_rows_stay_and_new_ones_start_near_their_mean(tmp_path, stored, grown):
  config, old = saved_base(tmp_path, vocab_size=stored, tie_word_embeddings=False)
  config.mesh.update(fsdp=2, tensor=2)
  card, run, _ = models.open_model(config, None)
  assert card.tokenizer.encode("<x_1><x_0>") == (258, 257)
  assert card.tokenizer.decode([258, 257]) == "<x_1><x_0>"
  params = models.initial_params(config, run)
  for name in ("embed", "lm_head"):
    before, after = old[name]["embedding"], params[name]["embedding"]
    assert after.shape == (grown, 16)
    assert after.sharding == run.abstract_params[name]["embedding"].sharding
    after = np.asarray(after)
    np.testing.assert_array_equal(after[:257], before[:257])
    noise = after[257:259] - before[:257].mean(0)
    assert 0.01 < noise.std() < 0.02 and (noise[0] != noise[1]).all()  # A tenth of 0.15.


def test_growth_survives_a_resume_and_the_export(tmp_path):
  torch, transformers = oracle(), oracle("transformers")
  config, _ = saved_base(tmp_path)
  config.data.eval, config.rl.steps = "", 1
  rl_lm.train(config, tmp_path / "run")
  shutil.rmtree(tmp_path / "base")
  config.rl.steps = 2
  rl_lm.train(config, tmp_path / "run")

  ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/hf").encode("b<x_1>c<x_0>")
  assert ids[1::2] == [258, 257]
  theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/hf")
  config.model.name = str(tmp_path / "run/hf")
  config.model.lora.rank = 2  # Nothing is new to this model, so LoRA is allowed.
  _, run, _ = models.open_model(config, None)
  ours = plain_logits(
    run.decoder, jax.device_get(models.initial_params(config, run)), np.array(ids)
  )
  assert ours.shape == (4, 320)
  np.testing.assert_allclose(theirs(torch.tensor([ids])).logits[0].detach(), ours, atol=1e-4)


def test_lora_and_odd_tokens_are_refused():
  card = ModelCard.from_scratch(1, 16, 2)
  with pytest.raises(UserError, match=r"adds 2 tokens.*LoRA freezes"):
    with_tokens(card.with_lora(2, 4.0), tokens())
  with pytest.raises(UserError, match="list of non-empty strings"):
    with_tokens(card, "<x_0>")
