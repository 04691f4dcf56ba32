"""One model on 1, 4 and 8 devices, with each mesh axis in use."""

import functools

import jax
import numpy as np
import pytest

from rl_lm import mesh as meshes
from rl_lm import objectives, optim
from rl_lm.checkpoints import arrays
from rl_lm.optim import iso
from rl_lm.sampling import Request, SamplingParams, sampler, scheduler
from rl_lm.training.learner import Learner
from tests.helpers import EXPERTS, episode, relative_error, tiny_decoder, tiny_run

ONE, EVERY_AXIS = (1, 1, 1), (2, 2, 2)
LAYOUTS = [(1, 2, 2), EVERY_AXIS]
# A vocabulary that the tensor axis cuts, though not into whole blocks of the draw.
MODEL = dict(vocab_size=264, num_hidden_layers=3, tie_word_embeddings=False)
VARIANTS = {"dense": {}, "lora": dict(lora_rank=4), "experts": EXPERTS}
# Three prompts, and more requests than rows: the batch is refilled, and shrinks.
REQUESTS = [Request(tuple(range(i, 3 + 9 * i)), (i, j)) for i in range(3) for j in range(8)]
SAMPLING = SamplingParams(40, temperature=0.8, stop_ids=tuple(range(16)), keep_hidden=True)


def new_run(layout, variant="dense"):
  decoder = tiny_decoder(remat=True, **MODEL | VARIANTS[variant])
  return tiny_run(decoder, layout, row_tokens=128, max_rows=16)


@functools.cache
def sampled(layout):
  return new_run(layout).generate(REQUESTS, SAMPLING)


@functools.cache
def gradient(layout, variant):
  """Of a loss that reads everything that the chunked pass gives."""
  region = objectives.trust_region("avg", mean_threshold=1e3)
  objective = objectives.policy_objective(entropy_coefficient=0.1, trust_region=region)
  learner = Learner(run := new_run(layout, variant), objective, optim.make_optimizer("adamw", 0.0))
  run.coefficients = dict(objective.coefficients)
  episodes = [
    episode(request.prompt, done.tokens, advantage=np.cos(i)).with_columns(
      sampler_logprob=done.logprobs, sampler_hidden=done.hidden
    )
    for i, (request, done) in enumerate(zip(REQUESTS, sampled(ONE), strict=True))
  ]
  found, tallies = learner.gradient(episodes, 2 * learner.sampler_head())
  totals = [sum(part[name].total for part in tallies) for name in ("sampler_kl", "sampler_tv")]
  return jax.device_get(found), totals


@functools.cache
def learner_on(layout, name, variant="dense"):
  optimizer = optim.make_optimizer(name, 1e-3, max_grad_norm=1.0)
  return Learner(new_run(layout, variant), objectives.supervised_objective(), optimizer)


def shardings(tree):
  return jax.tree.map(lambda x: x.sharding, tree)


def step(learner, params, state, variant="dense"):
  """Applies the one fixed gradient. Returns the change of the weights, them, and the state."""
  before, given = jax.tree.map(np.array, (params, gradient(ONE, variant)[0]))
  params, given = (
    jax.device_put(x, shardings(learner.run.abstract_params)) for x in (before, given)
  )
  params, state, _ = learner.updates["policy"].apply(params, state, given)
  return jax.tree.map(np.subtract, jax.device_get(params), before), params, state


@functools.cache
def first_step(layout, name, variant="dense"):
  learner = learner_on(layout, name, variant)
  params = learner.run.params["policy"]
  return step(learner, params, learner.init_state(params), variant)


def check(what, error, bound):
  print(f"{what}: {error:.1e}")
  assert error < bound


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_same_tokens(layout):
  found, expected = sampled(layout), sampled(ONE)
  assert [done.tokens.tolist() for done in found] == [done.tokens.tolist() for done in expected]
  errors = [np.abs(a.logprobs - b.logprobs).max() for a, b in zip(found, expected, strict=True)]
  check(f"log-probs on {layout}", max(errors), 2e-5)


def test_the_same_tokens_from_weights_too_large_to_gather_and_a_cut_distribution(monkeypatch):
  monkeypatch.setattr(meshes, "device_memory", lambda device: 1000)
  monkeypatch.setattr(sampler, "with_unstacked_kernels", lambda params: params)
  monkeypatch.setattr(scheduler, "_SHORTEST_CACHE", 20)
  sampling = SamplingParams(24, top_k=20, top_p=0.9)
  found, expected = (new_run(at).generate(REQUESTS[4:12], sampling) for at in (EVERY_AXIS, ONE))
  assert [done.tokens.tolist() for done in found] == [done.tokens.tolist() for done in expected]


@pytest.mark.parametrize(
  ("layout", "variant"),
  [*((at, "dense") for at in LAYOUTS), (EVERY_AXIS, "lora"), (EVERY_AXIS, "experts")],
)
def test_the_same_gradient(layout, variant):
  (found, divergences), (expected, wanted) = gradient(layout, variant), gradient(ONE, variant)
  check(f"{variant} gradient on {layout}", relative_error(found, expected), 1e-5)
  assert min(wanted) > 1
  np.testing.assert_allclose(divergences, wanted, rtol=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["adamw", "iso_adamw"])
def test_the_same_update(name, layout):
  found, expected = first_step(layout, name)[0], first_step(ONE, name)[0]
  for part in (found, expected):  # The dense leaves must not hide an error in the frames.
    assert optim_norm(part["layers"]) > optim_norm(part) / 2
  check(f"{name} on {layout}", relative_error(found, expected), 1e-3)


def optim_norm(tree):
  return np.sqrt(sum(np.sum(x**2) for x in jax.tree.leaves(tree)))


@pytest.mark.parametrize("name", ["adamw", "iso_adamw"])
def test_state_is_sharded_at_birth_after_a_step_and_restored_onto_any_layout(name, tmp_path):
  def assert_sharded_like_the_weights(learner, state):
    weights = shardings(learner.run.abstract_params)
    adam = (state.inner if name == "iso_adamw" else state)[1]
    for tree in (
      adam.mu,
      adam.nu,
      *((state.frames, state.residual) if name == "iso_adamw" else ()),
    ):
      for own, wanted in zip(
        jax.tree.structure(weights).flatten_up_to(tree), jax.tree.leaves(weights), strict=True
      ):
        assert all(x.sharding == wanted for x in jax.tree.leaves(own))

  saving = learner_on((1, 2, 2), name)
  assert_sharded_like_the_weights(saving, saving.init_state(saving.run.params["policy"]))
  _, params, state = first_step((1, 2, 2), name)
  assert_sharded_like_the_weights(saving, state)
  assert params["layers"]["up_proj"]["kernel"].addressable_shards[0].data.shape == (3, 16, 64)
  arrays.save(tmp_path / "saved", saved := {"params": params, "state": state})
  expected = step(saving, params, jax.tree.map(jax.numpy.copy, state))[0]

  for layout in (ONE, (1, 2, 1), EVERY_AXIS):
    learner = learner_on(layout, name)
    abstract = {"params": learner.run.abstract_params, "state": learner.abstract_state}
    loaded = arrays.load(tmp_path / "saved", abstract)
    jax.tree.map(np.testing.assert_array_equal, loaded, saved)
    assert_sharded_like_the_weights(learner, loaded["state"])
    if layout != (1, 2, 1):  # That would be one more program to compile.
      found = step(learner, loaded["params"], loaded["state"])[0]
      check(f"{name} resumed on {layout}", relative_error(found, expected), 1e-3)


def test_each_device_factors_only_its_share_of_the_matrices(monkeypatch):
  counts, factor = [], iso._factor

  def counted(stack):
    counts.append((bool(jax.sharding.get_abstract_mesh().manual_axes), len(stack)))
    return factor(stack)

  monkeypatch.setattr(iso, "_factor", counted)
  learner_on.__wrapped__(EVERY_AXIS, "iso_adamw", "experts").init_state.trace(
    new_run(EVERY_AXIS, "experts").abstract_params
  )
  experts = 3 * tiny_decoder(**EXPERTS).arch.experts
  assert 0 < max(count for on_device, count in counts if on_device) <= -(-2 * experts // 8)


@pytest.mark.parametrize(
  ("variant", "path", "spec"),
  [
    ("lora", "q_proj/lora_a", (None, "fsdp", None)),
    ("lora", "o_proj/lora_b", (None, None, "fsdp")),
    ("lora", "up_proj/lora_b", (None, None, "tensor")),
    ("lora", "up_proj/scale", ()),
    ("experts", "experts/up_proj/kernel", (None, None, "fsdp", "tensor")),
    ("experts", "experts/down_proj/kernel", (None, None, "tensor", "fsdp")),
    ("experts", "router/kernel", (None, "fsdp", None)),
  ],
)
def test_adapters_and_experts_are_sharded(variant, path, spec):
  abstract = tiny_decoder(**VARIANTS[variant]).abstract_params()
  found = meshes.weight_shardings(meshes.make_mesh(*EVERY_AXIS), abstract)["layers"]
  assert tuple(functools.reduce(dict.get, path.split("/"), found).spec) == spec
