import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rl_lm
from rl_lm.commands import models
from rl_lm.errors import UserError
from rl_lm.main import main
from rl_lm.model import lora
from rl_lm.model.card import ModelCard
from rl_lm.model.weights import save_weights
from rl_lm.optim import make_optimizer
from tests.commands.conftest import read_lines, small_config
from tests.helpers import (
  EXPERTS,
  oracle,
  picked,
  plain_logprobs,
  random_params,
  tiny_card,
  tiny_decoder,
  tiny_run,
)
from tests.model.test_transformers_parity import IDS, their_logprobs

BASE = tiny_decoder(attention_bias=True)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
  folder = tmp_path_factory.mktemp("base")
  config = {**tiny_card().config, "num_key_value_heads": 2, "attention_bias": True}
  ModelCard(config, {}, tiny_card().tokenizer).save(folder)
  save_weights(folder, random_params(BASE))
  return folder


def config_for(folder, name, rank):
  config = small_config(folder)
  config.model.name, config.data.eval = str(name), ""
  config.model.lora.update(rank=rank, alpha=7.0)
  # Long enough for the sampler to make its own copy of the kernels.
  config.rollout.update(max_new_tokens=17, prompts_per_step=1)
  config.optimizer.learning_rate = 3e-2
  return config


class Watched:
  """Two steps, a resume and a third, with what each step's batch was sampled from."""

  def __init__(self, folder, config):
    self.workdir, self.logprobs = folder / "run", []
    for steps in (2, 3):
      config.rl.steps = steps
      rl_lm.train(config, self.workdir, annotators=[self._compare], hooks=[self._keep])

  def _compare(self, episodes, run):
    sampler = [e.columns["sampler_logprob"] for e in episodes]
    unmoved = [
      picked(plain_logprobs(BASE, random_params(BASE), e.context, e.tokens, 0.7), e.tokens)
      for e in episodes
    ]
    self.logprobs.append([np.concatenate(x) for x in (sampler, run.logprobs(episodes), unmoved)])
    return {}

  def _keep(self, run, metrics):
    self.decoder, self.policy = run.decoder, jax.tree.map(np.array, run.params["policy"])


@pytest.fixture(scope="module")
def adapted(tmp_path_factory, base):
  folder = tmp_path_factory.mktemp("adapted")
  config = config_for(folder, base, rank=3)
  config.objective.kl_coefficient = 0.01
  return Watched(folder, config)


@pytest.fixture
def whole(tmp_path, base):
  return Watched(tmp_path, config_for(tmp_path, base, rank=0))


@pytest.mark.parametrize("training", ["adapted", "whole"])
def test_the_sampler_has_the_new_weights_after_an_update_and_after_a_resume(request, training):
  steps = request.getfixturevalue(training).logprobs
  for sampler, trainer, _ in steps:
    np.testing.assert_allclose(sampler, trainer, atol=1e-4, rtol=0)
  first, updated, resumed = (np.abs(sampler - unmoved).max() for sampler, _, unmoved in steps)
  assert first < 1e-4 and updated > 0.1 and resumed > 0.1


def test_only_the_adapters_move_and_the_reference_does_not(adapted):
  adapters, frozen = lora.detach(adapted.policy)
  jax.tree.map(np.testing.assert_array_equal, frozen, random_params(BASE))
  assert len(adapters["layers"]) == 7
  assert all(b.any() for part in adapters["layers"].values() for b in part["lora_b"])
  first, *later = (line["kl"] for line in read_lines(adapted.workdir / "metrics.jsonl"))
  assert abs(first) < 1e-6 and min(later) > 1e-3


def test_transformers_and_peft_give_the_policy_from_its_export(adapted, base):
  torch, peft, hf = oracle(), oracle("peft"), adapted.workdir / "hf"
  ours = plain_logprobs(adapted.decoder, adapted.policy, IDS[:1], IDS[1:])
  assert np.abs(ours - their_logprobs(base, IDS)).max() > 0.1
  np.testing.assert_allclose(their_logprobs(hf, IDS), ours, atol=1e-4, rtol=0)
  with torch.no_grad():
    model = peft.AutoPeftModelForCausalLM.from_pretrained(str(hf / "adapter"))  # Finds the base.
    theirs = model(torch.tensor([IDS])).logits[0, :-1].log_softmax(-1).numpy()
  np.testing.assert_allclose(theirs, ours, atol=1e-4, rtol=0)


def test_other_modes_use_the_runs_adapters_whatever_the_config_says(adapted, tmp_path, capsys):
  run = shutil.copytree(adapted.workdir, tmp_path / "run")
  shutil.rmtree(run / "hf")
  flags = [f"--workdir={run}", "--config.model.lora.rank=0", "--config.model.lora.alpha=1"]
  assert main([*flags, "--mode=export"]) == 0
  for name in (
    "model.safetensors",
    "adapter/adapter_model.safetensors",
    "adapter/adapter_config.json",
  ):
    assert (run / "hf" / name).read_bytes() == (adapted.workdir / "hf" / name).read_bytes()

  def answer(*flags):
    capsys.readouterr()
    assert main([*flags, "--mode=sample", "--prompt=1+1=", "--config.eval.temperature=0"]) == 0
    return json.loads(capsys.readouterr().out)["completion"]

  assert answer(*flags) == answer(*flags, f"--config.model.name={run / 'hf'}")
  with pytest.raises(UserError, match="It is an adapter"):
    ModelCard.load(run / "hf" / "adapter")


def test_new_adapters_follow_from_the_seed_alone(tmp_path, base):
  config = config_for(tmp_path, base, rank=4)
  config.model.lora.targets = ("down_proj", "q_proj")

  def initial(seed, **mesh):
    config.update(seed=seed, mesh=mesh)
    _, run, _ = models.open_model(config, None)
    params = models.initial_params(config, run)
    layouts = (jax.tree.map(lambda x: x.sharding, tree) for tree in (params, run.abstract_params))
    assert next(layouts) == next(layouts)
    return lora.detach(params)[0]["layers"]

  plain, other, sharded = initial(0), initial(1), initial(0, fsdp=2, tensor=2)
  assert set(plain) == {"down_proj", "q_proj"}
  jax.tree.map(np.testing.assert_array_equal, plain, sharded)
  a = np.asarray(plain["q_proj"]["lora_a"])
  assert 0.9 < np.abs(a).max() * 32**0.5 <= 1
  assert (a[0] != a[1]).all() and (a != other["q_proj"]["lora_a"]).all()


def test_the_export_does_not_depend_on_the_mesh(tmp_path):
  run = tiny_run(tiny_decoder(lora_rank=4), (1, 2, 2))
  save_weights(tmp_path / "plain", random_params(run.decoder))
  save_weights(tmp_path / "sharded", run.params["policy"])
  for file in ("model.safetensors", "adapter/adapter_model.safetensors"):
    assert (tmp_path / "plain" / file).read_bytes() == (tmp_path / "sharded" / file).read_bytes()


def test_muon_orthogonalises_each_layers_adapter_and_survives_the_first_zero_gradient():
  random, optimizer = np.random.default_rng(0), make_optimizer("muon", 1.0)
  b = np.float32(random.normal(size=(2, 3, 3 * 9)) * [[[1]], [[100]]])
  gradient = {"layers": {"q_proj": {"lora_a": np.zeros((2, 8, 3), np.float32), "lora_b": b}}}
  step = jax.jit(lambda g: optimizer.update(g, optimizer.init(g), g)[0])(gradient)
  assert not step["layers"]["q_proj"]["lora_a"].any()
  spectrum = np.linalg.svdvals(step["layers"]["q_proj"]["lora_b"]) / 9**0.5
  assert ((spectrum > 0.6) & (spectrum < 1.3)).all()


def test_an_adapter_below_the_kernels_rounding_still_counts_in_bfloat16():
  decoder = tiny_decoder(jnp.bfloat16, lora_rank=2)
  params = random_params(decoder)
  part = params["layers"]["v_proj"]
  part["kernel"] = np.sign(part["kernel"]) / 4
  part["lora_b"] *= 1e-3
  rounded = (part["kernel"] + 2 * part["lora_a"] @ part["lora_b"]).astype(jnp.bfloat16)
  assert (rounded == part["kernel"]).all()
  before = plain_logprobs(decoder, params, IDS[:1], IDS[1:]).block_until_ready()
  part["lora_b"] = 0 * part["lora_b"]
  assert (plain_logprobs(decoder, params, IDS[:1], IDS[1:]) != before).any()


@pytest.mark.parametrize(
  ("config", "rank", "target", "message"),
  [
    ({}, 4, "qproj", "Did you mean 'q_proj'"),
    ({}, 0, "q_proj", "rank is 0"),
    (EXPERTS, 4, "up_proj", "'up_proj', which is not a projection that this model can adapt"),
  ],
)
def test_bad_targets_are_refused(config, rank, target, message):
  card = ModelCard({**tiny_card().config, **config}, {}, tiny_card().tokenizer)
  with pytest.raises(UserError, match=message):
    card.with_lora(rank, 16.0, [target])
