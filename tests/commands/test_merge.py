"""`--mode=merge` and `--mode=diagnose`, on small random models and one short run."""

import json
import shutil
import tracemalloc
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy

import rl_lm
from benchmarks.bucket_kills import WORKDIR
from rl_lm import merging
from rl_lm.checkpoints.lock import locked
from rl_lm.commands import merge_sources
from rl_lm.errors import UserError
from rl_lm.main import main
from rl_lm.merging.tensors import Tensor
from rl_lm.model.card import ModelCard, read_vocabulary
from rl_lm.model.tensor_files import read_headers
from rl_lm.model.weights import save_by_module, save_weights
from tests.commands.conftest import snapshot
from tests.commands.gcs import empty_bucket
from tests.helpers import EXPERTS, oracle, random_params, tiny_card, tiny_decoder
from tests.model.test_transformers_parity import MIXTURE, save_random_model

QUERY, NORM = "model.layers.1.self_attn.q_proj.weight", "model.norm.weight"


def save_model(name, seed, dtype="float32", shard_bytes=2**30, **config):
  """The base at seed 0, and otherwise a model near it."""
  decoder = tiny_decoder(**config)
  params = jax.tree.map(
    lambda w, noise: w + 0.1 * bool(seed) * noise, *(random_params(decoder, s) for s in (0, seed))
  )
  card = tiny_card()
  ModelCard({**card.config, "num_key_value_heads": 2, **config}, {}, card.tokenizer).save(
    Path(name)
  )
  save_weights(Path(name), params, dtype, shard_bytes)


def read(name):
  return {key: np.float32(stored.read()) for key, stored in read_headers(name).items()}


def edit(name, **tensors):
  file = Path(name, "model.safetensors")
  tensors = safetensors.numpy.load_file(file) | tensors
  safetensors.numpy.save_file({k: v for k, v in tensors.items() if v is not None}, file)


def edit_json(path, change):
  value = json.loads(Path(path).read_text())
  change(value)
  Path(path).write_text(json.dumps(value))


def run(*flags, mode="merge"):
  return main([f"--mode={mode}", "--workdir=out", "--base=base", "--experts=a,b", *flags])


@pytest.fixture(scope="module")
def saved_models(tmp_path_factory):
  folder = tmp_path_factory.mktemp("models")
  save_model(folder / "base", 0, "bfloat16")
  save_model(folder / "a", 1, shard_bytes=40_000)
  save_model(folder / "b", 2)
  return folder


@pytest.fixture
def models(saved_models, tmp_path, monkeypatch):
  monkeypatch.chdir(shutil.copytree(saved_models, tmp_path / "models"))
  return read("base"), [read("a"), read("b")]


@pytest.mark.parametrize("method", merging.METHODS)
def test_streaming_gives_the_bits_that_trees_do(models, method):
  assert run(f"--method={method}") == 0
  chex.assert_trees_all_equal(read("out/hf"), merging.merge(*models, method))


def test_the_folder_and_its_record(models):
  edit("b", **{"lm_head.weight": models[1][1]["model.embed_tokens.weight"]})  # Tied, yet stored.
  Path("a/tokenizer.json").unlink()
  assert run("--option=keep_ratio=0.5", "--config.export.dtype=bfloat16") == 0
  record, card = json.loads(Path("out/hf/merge.json").read_text()), ModelCard.load("out/hf")
  assert (record["method"], record["options"]) == ("iso", {"keep_ratio": 0.5})
  assert [expert["name"] for expert in record["experts"]] == ["a", "b"]
  base, experts = models
  _, wanted = merging.merge_matrix(base[QUERY], [x[QUERY] for x in experts], keep_ratio=0.5)
  assert record["coefficients"][QUERY] == wanted.tolist() and len(record["coefficients"]) == 15
  assert {stored.dtype for stored in read_headers("out/hf").values()} == {"BF16"}
  assert (card.config["dtype"], card.tokenizer.stop_ids) == ("bfloat16", (256,))
  assert [path.name for path in Path("out").iterdir()] == ["hf"]


def test_transformers_loads_a_merge_of_mixtures_in_either_layout(tmp_path):
  torch, base, expert = oracle(), tmp_path / "base", tmp_path / "expert"
  from transformers import AutoModelForCausalLM

  save_random_model(base, "qwen3_moe", **MIXTURE)
  model = AutoModelForCausalLM.from_pretrained(base)
  for weight in model.parameters():
    weight.data += 0.05 * torch.randn_like(weight)
  model.save_pretrained(expert, save_original_format=False)
  rl_lm.merge(base, [expert, base], tmp_path / "out", "average", scale=np.float32(2))
  merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out/hf")
  torch.testing.assert_close(merged.state_dict(), model.state_dict())


def swap_tokens(tokenizer):
  vocabulary = tokenizer["model"]["vocab"]
  vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]


@pytest.mark.parametrize(
  ("spoil", "message"),
  [
    (lambda: edit("b", **{QUERY: None}), f"weights of b lack {QUERY}"),
    (lambda: edit("b", extra=np.ones(2)), "b has extra, which the base lacks"),
    (lambda: edit("b", **{NORM: np.ones(3)}), f"{NORM} of b has shape (3,)"),
    (lambda: edit("b", **{NORM: np.full(32, np.inf)}), f"{NORM} of b holds NaN or infinity"),
    (lambda: edit("b", **{"lm_head.weight": np.ones((257, 32))}), "stores a different head"),
    (lambda: configure(num_hidden_layers=1), "b lacks model.layers.1.input_layernorm.weight"),
    (lambda: configure(tie_word_embeddings=False), "b has lm_head.weight, which the base lacks"),
    (lambda: configure(vocab_size=300), "embed_tokens.weight has shape (300, 32) in b"),
    (lambda: configure(rope_theta=5.0), "another architecture than the base"),
    (lambda: configure(model_type="gptj"), "b: The architecture"),
    (lambda: edit_json("b/tokenizer.json", swap_tokens), "token 64 is 'b' there, but 'a' in base"),
  ],
)
def test_an_expert_that_does_not_fit_is_refused_before_any_merging(
  models, capsys, monkeypatch, spoil, message
):
  spoil()
  monkeypatch.delattr(Tensor, "checked")
  assert run() == 2
  assert message in capsys.readouterr().err and not Path("out").exists()


def test_added_tokens_are_kept_unless_experts_disagree(models, capsys):
  def add(name, token):
    edit_json(
      f"{name}/tokenizer.json",
      lambda old: old["added_tokens"].append(
        old["added_tokens"][0] | {"id": 257, "content": token}
      ),
    )

  add("a", "<tool>")
  assert run("--method=average") == 0 and read_vocabulary(Path("out/hf"))[257] == "<tool>"
  add("b", "<think>")
  assert run() == 2 and "'<think>' there, but '<tool>' in a" in capsys.readouterr().err


def configure(**changes):
  edit_json("b/config.json", lambda config: config.update(changes))


@pytest.mark.parametrize(
  ("flags", "message"),
  [
    (["--method=ties", "--option=densty=0.5"], "ties has no option 'densty'"),
    (["--method=average", "--option=scale=1e300"], "overflows in model.embed_tokens.weight"),
    (["--experts=a,"], "stray comma"),
    (["--experts=./no/such/model"], "Check --base and --experts"),
    (["--workdir=a"], "The input a lies where the result would go"),
    (["--mode=diagnose", "--option=alpha=0"], "Name only one"),
    (["--mode=diagnose", "--option=spectra=no"], "must be true or false"),
    (["--mode=diagnose", "--option=density=1"], "no option 'density'"),
  ],
)
def test_mistakes_change_nothing(models, capsys, flags, message):
  before = snapshot(".")
  assert run(*flags) == 2
  assert message in capsys.readouterr().err and snapshot(".") == before


def test_no_earlier_result_is_lost(models, monkeypatch, capsys):
  assert run("--method=average") == 0
  first = snapshot("out")
  assert run("--method=average") == 0 and snapshot("out") == first
  assert run("--experts=out") == run("--experts=out/hf") == 2
  with locked(Path("out").absolute()):
    assert run() == 2

  def stop(*_):
    raise KeyboardInterrupt

  for fault, status in ((stop, 130), (lambda *_: edit("b", extra=np.ones(1)), 2)):
    with monkeypatch.context() as patch:
      patch.setattr("rl_lm.commands.merge.copy_tokenizer", fault)
      assert run() == status and snapshot("out") == first
  assert "changed while it was being read" in capsys.readouterr().err

  edit("b", extra=None, **{NORM: np.zeros(32, np.float32)})
  assert run("--method=average") == 0  # The same command, on other weights.
  assert list(snapshot("out/exports/merge-1").values()) != list(snapshot("out/hf").values())
  assert sorted(snapshot("out/exports/merge-1").values()) == sorted(first.values())

  Path("out/hf/merge.json").unlink()
  assert run() == 2 and "would overwrite" in capsys.readouterr().err


def test_workdirs_as_inputs(finished, capsys):
  def moved(name, workdir="out"):
    record = rl_lm.merge("run/checkpoints/rl/2", [name], workdir, "average")
    return record["experts"][0]["checkpoint"], read(f"{workdir}/hf")

  final = read("whole/hf")
  assert merge_sources.find_source("run").weights == Path("run/hf").resolve()
  shutil.rmtree("run/hf")
  step, unpacked = moved("run")
  assert step == "rl/4" and not Path("out/.unpacked").exists()
  chex.assert_trees_all_close(unpacked, final, atol=1e-7)
  assert moved("out", "again")[0] is None  # A merge's workdir.

  shutil.rmtree("whole/checkpoints/rl/4")  # Now its hf/ is not its newest checkpoint's.
  step, earlier = moved("whole")
  assert step == "rl/2" and np.abs(earlier[NORM] - final[NORM]).max() > 1e-3

  before = snapshot("run")
  with pytest.raises(UserError, match="holds a training run"):
    rl_lm.merge("out", ["again"], "run")
  with pytest.raises(UserError, match="A training run replaces"):
    rl_lm.merge("out", ["again"], "run/checkpoints/rl/4")
  assert snapshot("run") == before
  shutil.rmtree("run/checkpoints/rl")
  with pytest.raises(UserError, match="no checkpoint yet"):
    rl_lm.merge("out", ["run"], "third")


@pytest.mark.parametrize("config", [{"lora_rank": 2}, EXPERTS], ids=["lora", "experts"])
def test_unpacking_by_module_gives_the_export(tmp_path, config):
  decoder = tiny_decoder(**config)
  params, asked = random_params(decoder), []

  def load(part):
    asked.append(sum(leaf is not ... for leaf in jax.tree.leaves(part)))
    return jax.tree.map(lambda leaf, value: leaf if leaf is ... else value, part, params)

  save_by_module(tmp_path / "ours", decoder.abstract_params(), load)
  save_weights(tmp_path / "export", params)
  chex.assert_trees_all_equal(read(tmp_path / "ours"), read(tmp_path / "export"))
  assert max(asked) <= 4 and sum(asked) == len(jax.tree.leaves(params))


def test_in_a_bucket(models):
  empty_bucket()
  assert run("--method=average", f"--workdir={WORKDIR}") == 0
  assert run("--method=average", f"--experts={WORKDIR}") == 0
  chex.assert_trees_all_close(read("out/hf"), merging.merge(*models, "average"), atol=1e-6)


def test_memory_is_a_few_tensors(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  save_model("base", 0, num_hidden_layers=12, hidden_size=128, intermediate_size=512)
  assert merge_sources.find_source("base").abstract  # Tracing takes memory too.
  tracemalloc.start()
  rl_lm.merge("base", ["base"], "out", "ram_plus")
  _, peak = tracemalloc.get_traced_memory()
  tracemalloc.stop()
  assert peak < Path("base/model.safetensors").stat().st_size / 3


def test_diagnose(models, capsys):
  Path("b").rename("[bold]b")
  assert run("--experts=a,[bold]b", "--option=threshold=0.01", mode="diagnose") == 0
  first = Path("out/diagnostics.json").read_text()
  found, wanted = json.loads(first), merging.diagnose(*models, threshold=0.01)
  assert found["pairs"] == wanted["pairs"]
  assert found["experts"][1] == found["experts"][1] | wanted["experts"][1] | {"name": "[bold]b"}
  printed = capsys.readouterr().out
  assert "[bold]b" in printed and f"{wanted['pairs'][0]['cosine']:.4g}" in printed

  assert run("--experts=a", "--option=alpha=0.25", mode="diagnose") == 0
  chex.assert_trees_all_equal(read("out/hf"), merging.spectrum_swap(models[0], models[1][0], 0.25))
  assert Path("out/evaluations/replaced-diagnostics-1.json").read_text() == first
  narrow = "--config.export.dtype=bfloat16"
  assert run("--experts=a", "--option=alpha=0.25", narrow, mode="diagnose") == 0
  assert {stored.dtype for stored in read_headers("out/hf").values()} == {"BF16"}
