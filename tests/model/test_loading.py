import contextlib
import json
import os
import pickle
import socket
import subprocess
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from rl_lm.errors import UserError
from rl_lm.model.architecture import read_architecture
from rl_lm.model.card import ModelCard
from rl_lm.model.tensor_files import Stored
from rl_lm.model.weights import load_weights, save_weights
from tests.helpers import EXPERTS, random_params, tiny_card, tiny_decoder, tiny_run


@pytest.mark.parametrize(
  ("change", "named"),
  [
    ({"model_type": "gptj", "architectures": ["GPTJForCausalLM"]}, "GPTJForCausalLM"),
    ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
    ({"model_type": "gemma", "architectures": None}, "gemma"),
    ({"rope_scaling": {"type": "longrope"}}, "longrope"),
    ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
    ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor"),
    ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ({"num_key_value_heads": 3}, "num_key_value_heads"),
    ({"hidden_size": "32"}, "hidden_size is '32'"),
    ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
    ({"rope_theta": 0}, "rope_theta"),
    ({"hidden_act": "gelu"}, "gelu"),
    ({"quantization_config": {"bits": 4}}, "quantized"),
    ({**EXPERTS, "mlp_only_layers": [0]}, "mlp_only_layers"),
    ({**EXPERTS, "decoder_sparse_step": 2}, "decoder_sparse_step"),
    ({**EXPERTS, "num_experts": 0}, "num_experts is 0"),
    ({**EXPERTS, "num_experts_per_tok": 9}, "num_experts_per_tok is 9"),
  ],
)
def test_what_the_decoder_cannot_compute_is_refused_by_name(change, named):
  with pytest.raises(UserError, match=named):
    read_architecture({**tiny_card().config, **change})


@pytest.mark.parametrize(
  "junk", [None, "x", -1, 0, 1.5, float("nan"), 10**400, [1], {"a": 1}, True]
)
def test_junk_in_any_key_is_refused_or_harmless(junk):
  yarn = {"type": "yarn", "factor": 4, "beta_fast": 32, "attention_factor": 1}
  sound = {**tiny_card().config, "head_dim": 8, "rms_norm_eps": 1e-5, "rope_scaling": yarn}
  changes = [{key: junk} for key in sound] + [{"rope_scaling": {**yarn, k: junk}} for k in yarn]
  for change in changes:
    with contextlib.suppress(UserError):
      arch = read_architecture({**sound, **change})
      assert (arch.layers, arch.head_dim) == (2, 8)
      assert np.isfinite([*arch.rope.frequencies, arch.rope.amplitude, arch.norm_eps]).all()


def test_stop_ids_come_from_the_tokenizer_and_both_model_files(tmp_path):
  tiny_card().save(tmp_path)
  (tmp_path / "config.json").write_text(json.dumps({**tiny_card().config, "eos_token_id": 1}))
  (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [106, 1]}))
  assert ModelCard.load(tmp_path).tokenizer.stop_ids == (256, 1, 106)


def test_a_bfloat16_file_loads_as_float32(tmp_path):
  run = tiny_run()
  save_weights(tmp_path, run.params["policy"], "bfloat16")
  loaded = load_weights(tmp_path, run.abstract_params)
  rounded = jax.tree.map(lambda x: x.astype(jnp.bfloat16).astype(jnp.float32), run.params["policy"])
  jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), loaded, rounded)


def test_weights_that_do_not_fit_are_named(tmp_path):
  run, file = tiny_run(), tmp_path / "model.safetensors"
  with pytest.raises(UserError, match=r"has no model\.safetensors"):
    load_weights(tmp_path, run.abstract_params)
  save_weights(tmp_path, run.params["policy"])
  with pytest.raises(UserError, match=r"down_proj\.weight .* has shape \(32, 128\)"):
    load_weights(tmp_path, tiny_run(tiny_decoder(intermediate_size=8)).abstract_params)
  with pytest.raises(UserError, match=r"lack lm_head\.weight"):
    load_weights(tmp_path, tiny_run(tiny_decoder(tie_word_embeddings=False)).abstract_params)

  tensors = safetensors.numpy.load_file(file)
  head = tensors["model.embed_tokens.weight"] + 1
  safetensors.numpy.save_file({**tensors, "lm_head.weight": head}, file)
  with pytest.raises(UserError, match="stores a different head"):
    load_weights(tmp_path, run.abstract_params)
  for norm, named in ((np.ones(32, np.int8), "is I8"), (np.full(32, np.nan), "holds NaN")):
    safetensors.numpy.save_file({**tensors, "model.norm.weight": norm}, file)
    with pytest.raises(UserError, match=rf"model\.norm\.weight .* {named}"):
      load_weights(tmp_path, run.abstract_params)
  file.write_bytes(file.read_bytes()[:-100])
  with pytest.raises(UserError, match="damaged"):
    load_weights(tmp_path, run.abstract_params)


def test_tensors_that_the_config_leaves_out_are_reported(tmp_path, caplog):
  save_weights(tmp_path, tiny_run().params["policy"])
  load_weights(tmp_path, tiny_run(tiny_decoder(num_hidden_layers=1)).abstract_params)
  assert "9 tensors that its config.json does not call for, such as model.layers.1" in caplog.text


@pytest.mark.parametrize("config", [{}, EXPERTS], ids=["dense", "experts"])
def test_each_shard_is_read_by_itself_and_once(tmp_path, monkeypatch, config):
  run = tiny_run(tiny_decoder(**config), mesh=(1, 2, 2))
  save_weights(tmp_path, run.params["policy"])
  sizes, read = [], Stored.read

  def counted(self, spans):
    sizes.append((self.name, (part := read(self, spans)).size))
    return part

  monkeypatch.setattr(Stored, "read", counted)
  loaded = load_weights(tmp_path, run.abstract_params)
  jax.tree.map(np.testing.assert_array_equal, loaded, run.params["policy"])
  for leaf, wanted in zip(*map(jax.tree.leaves, (loaded, run.abstract_params)), strict=True):
    assert leaf.sharding == wanted.sharding
  assert sum(size for _, size in sizes) == sum(leaf.size for leaf in jax.tree.leaves(loaded))
  assert [size for name, size in sizes if "0.self_attn.q_proj" in name] == [32 * 32 // 4] * 4


def test_saving_holds_a_small_part_of_the_model_at_a_time(tmp_path):
  decoder = tiny_decoder(num_hidden_layers=24, hidden_size=128, intermediate_size=256)
  params = tiny_run(decoder, mesh=(1, 2, 2)).params["policy"]
  save_weights(None, params)  # Compiling takes memory too.
  tracemalloc.start()
  save_weights(tmp_path, params)
  _, peak = tracemalloc.get_traced_memory()
  tracemalloc.stop()
  assert peak < params["layers"]["up_proj"]["kernel"].nbytes / 2


def test_two_hosts_read_only_their_own_halves_and_write_the_whole(tmp_path):
  decoder = tiny_decoder(**EXPERTS, num_hidden_layers=1)
  params = random_params(decoder)
  (tmp_path / "shapes").write_bytes(pickle.dumps(decoder.abstract_params()))
  save_weights(tmp_path / "sound", params)
  params["layers"]["q_proj"]["kernel"][0, -1, 0] = np.nan
  save_weights(tmp_path / "with_nan", params)
  with socket.create_server(("127.0.0.1", 0)) as free:
    port = str(free.getsockname()[1])
  script = [sys.executable, "-m", "tests.model.weights_host"]
  environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
  processes = [subprocess.Popen([*script, host, port, tmp_path], env=environment) for host in "01"]
  try:
    assert [process.wait(300) for process in processes] == [0, 0]
  finally:
    for process in processes:
      process.kill()

  sound, out = (tmp_path / name / "model.safetensors" for name in ("sound", "out"))
  assert out.read_bytes() == sound.read_bytes()
  tensors = safetensors.numpy.load_file(sound)
  for host in range(2):
    seen = json.loads((tmp_path / f"seen{host}.json").read_text())
    assert all(seen["read"][name] == x.size // 2 for name, x in tensors.items() if "proj" in name)
    assert seen["read"]["model.embed_tokens.weight"] == 257 * 32 // 2
    assert "q_proj.weight" in seen["refusal"] and ("On host 1" in seen["refusal"]) == (host == 0)
    assert ("could_not_write" in seen) == (host == 0)
