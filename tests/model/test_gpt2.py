"""GPT-2, whose parts and files differ most from the other families', against transformers."""

import os

import numpy as np
import pytest
import safetensors.numpy

import rl_lm
from rl_lm.config import changed
from rl_lm.errors import UserError
from rl_lm.mesh import make_mesh
from rl_lm.model import lora
from rl_lm.model.architecture import read_architecture
from rl_lm.model.card import ModelCard
from rl_lm.model.decoder import Decoder
from rl_lm.model.tensor_files import read_headers
from rl_lm.model.weights import load_weights, save_weights
from rl_lm.sampling import Request, SamplingParams
from rl_lm.training.run import Run
from tests.commands.conftest import read_lines, small_config, write_rows
from tests.helpers import episode, oracle, picked, plain_logprobs, random_params, tiny_card
from tests.model.test_transformers_parity import (
  IDS,
  assert_sampler_and_trainer_match,
  open_run,
  our_logprobs,
  their_logprobs,
)

CONFIG = {"vocab_size": 257, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 60}
FILE = "model.safetensors"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
  torch, folder = oracle(), tmp_path_factory.mktemp("gpt2")
  import transformers

  torch.manual_seed(0)
  config = transformers.GPT2Config(**CONFIG, bos_token_id=256, eos_token_id=256)
  model = transformers.GPT2LMHeadModel(config)
  for name, weight in model.named_parameters():
    torch.nn.init.normal_(weight, float("ln_" in name and "weight" in name), 0.2)
  model.save_pretrained(folder)
  tiny_card().tokenizer.backend.save_pretrained(folder)
  return folder


def test_it_matches_up_to_the_last_position_of_its_context(base):
  _, run = open_run(base)
  np.testing.assert_allclose(our_logprobs(run, IDS), their_logprobs(base, IDS), atol=1e-4, rtol=0)
  assert_sampler_and_trainer_match(base, run, IDS[:40])  # Prefill pads this past the context.


def test_what_would_read_past_its_context_is_refused(base, tmp_path):
  _, run = open_run(base)
  with pytest.raises(UserError, match=r"prompt of 40 tokens and a response of 22, .* 60 positions"):
    run.generate([Request(tuple(IDS[:40]), (0,))], SamplingParams(22))
  with pytest.raises(UserError, match="test:1 has a prompt of 2 tokens and a response of 60"):
    run.logprobs([episode(IDS[:2], IDS)])
  long = write_rows(tmp_path / "long.jsonl", [{"question": "1+1=", "answer": "2" * 57}])
  keys = {"model.name": str(base), "data.eval": "", "supervised": {"steps": 1, "data": long}}
  with pytest.raises(UserError, match=r"long\.jsonl:1 has a prompt of 4 tokens"):
    rl_lm.train(changed(small_config(tmp_path), keys), tmp_path / "run")
  run.check_fit([episode(IDS[:1], IDS)])  # The last token is never read.


def test_distilgpt2_matches_and_exports_as_it_came(tmp_path):
  oracle()
  name = "distilbert/distilgpt2"
  try:
    card, run = open_run(name)
  except UserError as error:
    if os.environ.get("CI"):
      raise
    pytest.skip(str(error))
  prompt = card.tokenizer.encode_prompt("Tom has 3 apples and buys 4 more. Now he has")
  (done,) = run.generate([Request(prompt, (0,))], SamplingParams(8))
  card.save(tmp_path)
  save_weights(tmp_path, run.params["policy"])
  hubs = read_headers(name)
  for tensor, exported in read_headers(tmp_path).items():
    assert np.array_equal(exported.read(), hubs[tensor].read())
  ids = [*prompt, *done.tokens.tolist()]
  theirs = picked(their_logprobs(tmp_path, ids), ids[1:])
  # Its logits are near -100, where float32 is coarse.
  np.testing.assert_allclose(done.logprobs, theirs[len(prompt) - 1 :], atol=5e-4, rtol=0)


def test_it_computes_the_same_on_a_mesh(base):
  card, plain = open_run(base)
  run = Run(plain.decoder, card.tokenizer, make_mesh(1, 2, 2))
  run.params["policy"] = load_weights(base, run.abstract_params)
  fused = run.params["policy"]["layers"]["qkv_proj"]["kernel"]
  assert fused.sharding.shard_shape(fused.shape) == (2, 16, 48)
  (done,) = run.generate([Request(tuple(IDS[:9]), (0,))], SamplingParams(4))
  (expected,) = plain.logprobs([episode(IDS[:9], done.tokens)])
  np.testing.assert_allclose(done.logprobs, expected, atol=1e-4, rtol=0)


def test_openais_layout_loads_and_exports_as_transformers_writes_it(base, tmp_path, caplog):
  tensors = safetensors.numpy.load_file(base / FILE)
  old = {name.removeprefix("transformer."): x for name, x in tensors.items()}
  safetensors.numpy.save_file(old | {"h.0.attn.bias": np.ones((1, 1, 60, 60))}, tmp_path / FILE)
  params = load_weights(tmp_path, Decoder(ModelCard.load(base).arch).abstract_params())
  assert "left out" not in caplog.text
  save_weights(tmp_path / "out", params)
  assert (tmp_path / "out" / FILE).read_bytes() == (base / FILE).read_bytes()


def test_adapters_export_merged_and_for_peft(base, tmp_path):
  torch, peft = oracle(), oracle("peft")
  card = ModelCard.load(base).with_lora(2, 4.0, base=str(base))
  params = random_params(decoder := Decoder(card.arch))
  own = load_weights(base, lora.detach(decoder.abstract_params())[1])
  params = lora.join(own, params)
  card.save(tmp_path)
  save_weights(tmp_path, params)
  ours = plain_logprobs(decoder, params, IDS[:1], IDS[1:])
  assert np.abs(ours - their_logprobs(base, IDS)).max() > 0.1
  np.testing.assert_allclose(their_logprobs(tmp_path, IDS), ours, atol=1e-4, rtol=0)
  with torch.no_grad():
    model = peft.AutoPeftModelForCausalLM.from_pretrained(str(tmp_path / "adapter"))
    theirs = model(torch.tensor([IDS])).logits[0, :-1].log_softmax(-1).numpy()
  np.testing.assert_allclose(theirs, ours, atol=1e-4, rtol=0)


def test_it_trains_with_iso_and_merges(base, tmp_path):
  config = small_config(tmp_path)
  config.model.name, config.data.eval = str(base), ""
  config.optimizer.name, config.rl.steps = "iso_adamw", 1
  rl_lm.train(config, tmp_path / "run")
  assert read_lines(tmp_path / "run/metrics.jsonl")[0]["grad_norm"] > 0
  before, after = (safetensors.numpy.load_file(f / FILE) for f in (base, tmp_path / "run/hf"))
  assert all((before[name] != after[name]).any() for name in before)
  fused = "transformer.h.1.attn.c_attn.weight"
  np.testing.assert_allclose(*(np.linalg.svdvals(x[fused]) for x in (before, after)), rtol=1e-4)

  # Some mergers treat a matrix's two sides differently, and expect the output side first.
  assert read_headers(base)[fused].read().shape == (96, 32)
  rl_lm.merge(base, [tmp_path / "run"], tmp_path / "merged", "task_arithmetic", scale=0.5)
  for name, merged in safetensors.numpy.load_file(tmp_path / "merged/hf" / FILE).items():
    np.testing.assert_allclose(merged, (before[name] + after[name]) / 2, atol=1e-6)


@pytest.mark.parametrize(
  "change",
  [
    {"activation_function": "relu"},
    {"scale_attn_weights": False},
    {"scale_attn_by_inverse_layer_idx": True},
    {"add_cross_attention": True},
    {"n_head": 5},
    {"n_inner": "wide"},
  ],
)
def test_what_the_decoder_cannot_compute_is_refused_by_name(change):
  with pytest.raises(UserError, match=next(iter(change))):
    read_architecture({"model_type": "gpt2", **CONFIG, **change})
