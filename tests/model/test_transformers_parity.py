"""The decoder, its import and its export, against transformers on PyTorch."""

import json
import os

import jax
import numpy as np
import optax
import pytest
import safetensors

from rl_lm.errors import UserError
from rl_lm.mesh import make_mesh
from rl_lm.model.card import ModelCard
from rl_lm.model.decoder import Decoder
from rl_lm.model.weights import load_weights, save_weights
from rl_lm.objectives import supervised_objective
from rl_lm.sampling import Request, SamplingParams
from rl_lm.training.learner import Learner
from rl_lm.training.run import Run
from tests.helpers import episode, oracle, picked, plain_logprobs, tiny_card

SIZES = {
  "vocab_size": 257,
  "hidden_size": 32,
  "intermediate_size": 48,
  "num_hidden_layers": 2,
  "num_attention_heads": 4,
  "num_key_value_heads": 2,
  "max_position_embeddings": 256,
  "bos_token_id": None,
  "eos_token_id": 256,
}
MIXTURE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
FAMILIES = {
  "llama": ("llama", {"tie_word_embeddings": True}),
  "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16}),
  "mistral": ("mistral", {"sliding_window": 9}),
  "qwen2": ("qwen2", {"sliding_window": 9}),
  "qwen2 with a window": (
    "qwen2",
    {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
  ),
  "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
  "qwen3_moe": ("qwen3_moe", {**MIXTURE, "head_dim": 16, "norm_topk_prob": True}),
}
ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 64}
ROPES = {
  "default": {},
  "linear": {"factor": 4.0},
  "llama3": {**ORIGINAL, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
  "yarn": ORIGINAL,
}
IDS = np.random.default_rng(0).integers(0, 256, 60).tolist()


def save_random_model(folder, family, shard_size="1GB", as_on_hub=True, **options):
  torch = oracle()
  import transformers

  torch.manual_seed(0)
  config = transformers.AutoConfig.for_model(family, **SIZES, **options)
  model = transformers.AutoModelForCausalLM.from_config(config)
  for name, weight in model.named_parameters():
    torch.nn.init.normal_(weight, float("norm" in name), 0.2)
  model.save_pretrained(folder, max_shard_size=shard_size, save_original_format=as_on_hub)
  tiny_card().tokenizer.backend.save_pretrained(folder)


def their_logprobs(name, ids):
  torch = oracle()
  import transformers

  model, report = transformers.AutoModelForCausalLM.from_pretrained(
    name, dtype=torch.float32, output_loading_info=True
  )
  assert not report["missing_keys"] and not report["unexpected_keys"]
  with torch.no_grad():
    return model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1).numpy()


def open_run(name):
  card = ModelCard.load(name)
  run = Run(Decoder(card.arch), card.tokenizer, make_mesh())
  run.params["policy"] = load_weights(name, run.abstract_params)
  return card, run


def our_logprobs(run, ids):
  return plain_logprobs(run.decoder, run.params["policy"], ids[:1], ids[1:])


def assert_sampler_and_trainer_match(name, run, prompt):
  (done,) = run.generate([Request(tuple(prompt), (0,))], SamplingParams(20))
  ids = [*prompt, *done.tokens.tolist()]
  theirs = picked(their_logprobs(name, ids), ids[1:])[-20:]
  (trainer,) = run.logprobs([episode(prompt, done.tokens)])
  np.testing.assert_allclose(done.logprobs, theirs, atol=1e-4, rtol=0)
  np.testing.assert_allclose(trainer, theirs, atol=1e-4, rtol=0)
  np.testing.assert_allclose(trainer, done.logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("family", "options"), FAMILIES.values(), ids=FAMILIES)
def test_each_family_matches_from_sharded_files(tmp_path, family, options):
  save_random_model(tmp_path, family, shard_size="40KB", **options)
  assert len(list(tmp_path.glob("*.safetensors"))) > 1
  _, run = open_run(tmp_path)
  theirs = their_logprobs(tmp_path, IDS)
  np.testing.assert_allclose(our_logprobs(run, IDS), theirs, atol=1e-4, rtol=0)
  assert_sampler_and_trainer_match(tmp_path, run, IDS[:14])


@pytest.mark.parametrize("layout", ["v4", "v5"])
@pytest.mark.parametrize("kind", ROPES)
def test_rope_settings_are_read_in_both_layouts(tmp_path, kind, layout):
  scaling = {"rope_type": kind, **ROPES[kind]}
  save_random_model(
    tmp_path, "llama", head_dim=16, rope_parameters={**scaling, "rope_theta": 500.0}
  )
  theirs = their_logprobs(tmp_path, IDS)
  if layout == "v4":
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    if kind == "linear":
      scaling["type"] = scaling.pop("rope_type")
    config |= {"rope_theta": 500.0, "rope_scaling": None if kind == "default" else scaling}
    (tmp_path / "config.json").write_text(json.dumps(config))
  np.testing.assert_allclose(our_logprobs(open_run(tmp_path)[1], IDS), theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("tied", "shard_bytes"), [(True, 10**9), (False, 40_000)])
def test_a_trained_model_exports_with_the_right_head(tmp_path, tied, shard_bytes):
  save_random_model(tmp_path / "base", "qwen2", tie_word_embeddings=tied)
  card, run = open_run(tmp_path / "base")
  learner = Learner(run, supervised_objective(), optax.adam(1e-2))
  run.optimizer_states["policy"] = learner.init_state(run.params["policy"])
  learner.update([episode(IDS[:10], IDS[10:])])
  out = tmp_path / "out"
  card.save(out)
  save_weights(out, run.params["policy"], shard_bytes=shard_bytes)

  theirs = their_logprobs(out, IDS)
  np.testing.assert_allclose(our_logprobs(run, IDS), theirs, atol=1e-4, rtol=0)
  assert np.abs(theirs - their_logprobs(tmp_path / "base", IDS)).max() > 0.1
  files = list(out.glob("*.safetensors"))
  names = [name for file in files for name in safetensors.safe_open(file, "numpy").keys()]  # noqa: SIM118
  assert (len(files) > 1) == ("lm_head.weight" in names) == (not tied)
  assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] == tied
  jax.tree.map(np.testing.assert_array_equal, open_run(out)[1].params, run.params)


def test_experts_load_stacked_and_export_as_the_hub_has_them(tmp_path):
  options = {**MIXTURE, "use_sliding_window": True, "sliding_window": 9, "attention_bias": True}
  for name in ("stacked", "hub"):
    save_random_model(tmp_path / name, "qwen3_moe", as_on_hub=name == "hub", **options)
  card, run = open_run(tmp_path / "stacked")
  assert not card.arch.norm_routing
  card.save(tmp_path / "out")
  save_weights(tmp_path / "out", run.params["policy"])

  stacked, hub, out = (tmp_path / name / "model.safetensors" for name in ("stacked", "hub", "out"))
  assert b"experts.gate_up_proj" in stacked.read_bytes()
  assert b"experts.5.up_proj.weight" in hub.read_bytes()
  assert out.read_bytes() == hub.read_bytes()
  theirs = their_logprobs(out.parent, IDS)
  np.testing.assert_allclose(our_logprobs(run, IDS), theirs, atol=1e-4, rtol=0)


def test_smollm2_matches():
  oracle()
  name = "HuggingFaceTB/SmolLM2-135M-Instruct"
  try:
    card, run = open_run(name)
  except UserError as error:
    if os.environ.get("CI"):
      raise
    pytest.skip(str(error))
  prompt = card.tokenizer.encode_prompt([{"role": "user", "content": "Why is the sky blue?"}])
  assert card.tokenizer.decode(prompt, keep_special=True).endswith("<|im_start|>assistant\n")
  assert_sampler_and_trainer_match(name, run, prompt)
