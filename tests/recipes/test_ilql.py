import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import rl_lm
from rl_lm.config import changed
from rl_lm.errors import UserError
from rl_lm.main import main
from rl_lm.mesh import make_mesh, weight_shardings
from rl_lm.recipes.ilql import ilql_objective, value_guide
from rl_lm.sampling import Request, SamplingParams
from rl_lm.training.learner import Learner
from rl_lm.training.updates import abstract_heads
from tests.commands.conftest import read_lines, write_rows
from tests.helpers import (
  episode,
  picked,
  plain_logprobs,
  relative_error,
  tiny_decoder,
  tiny_run,
)
from tests.objectives.packing import differentiate, means, pack

OUTPUTS = ("value", "q1", "q2", "slow_q", "cql_loss")


def test_the_loss_and_its_gradient_by_hand():
  """The first episode has an observation inside it, and the second follows it in the same row."""
  first = dict(logprob=[-1, 0, -2], mask=[True, False, True], advantage=[0, 0, 1])
  stats, batch = pack([first, dict(logprob=[-3], advantage=-1.0)], shape=(1, 7))

  def placed(*values):
    return jnp.full((1, 7), jnp.nan).at[0, jnp.array([1, 3, 4])].set(jnp.array(values))

  heads = {
    "value": placed(0.2, 0.6, 5),
    "q1": placed(0.1, 0.5, 0),
    "q2": placed(0.3, 1.0, -1),
    "slow_q": placed(0.7, 0.1, 5),
    "cql_loss": placed(2.0, 4, 6),
  }
  objective = ilql_objective(discount=0.5, cql_coefficient=0.1, likelihood_coefficient=2.0)
  loss, metrics, gradient = differentiate(objective)(stats._replace(heads=heads), batch)
  # Q's targets are 0.5 * 0.6, 1 and -1. V's errors are +0.5, -0.5 and 0.
  q_loss, value_loss = 0.2**2 + 0.5**2 + 1, 0.175 + 0.075
  assert_allclose(loss, (q_loss + value_loss + 0.1 * 12 + 2 * 6) / 3, rtol=1e-6)
  assert_allclose([means(metrics)[k] * 3 for k in ("q_loss", "value_loss")], [1.29, 0.25], 1e-6)
  slopes = dict(value=[-0.7, 0.3, 0], q1=[-0.4, -1, 2], q2=[0] * 3, slow_q=[0] * 3)
  for name, expected in (slopes | {"cql_loss": [0.1] * 3}).items():
    assert_allclose(3 * gradient.heads[name], np.nan_to_num(placed(*expected)), atol=1e-6)

  # The first target becomes 0.5 * (0.75 * 0.6 + 0.25 * 1) = 0.35.
  traced = ilql_objective(discount=0.5, trace_decay=0.25)
  _, metrics, _ = differentiate(traced)(stats._replace(heads=heads), batch)
  assert_allclose(3 * means(metrics)["q_loss"], 0.25**2 + 0.05**2 + 0.5**2 + 1, rtol=1e-6)


def random_heads(run, seed=0):
  random = np.random.default_rng(seed)
  abstract = abstract_heads(ilql_objective().heads, run.decoder, run.mesh)
  heads = jax.tree.map(lambda x: np.float32(random.normal(0, 0.1, x.shape)), abstract)
  return jax.device_put(heads, weight_shardings(run.mesh, abstract))


def dense(head, hidden):
  """A head's outputs for the whole vocabulary, or for V the one output."""
  x = hidden / np.sqrt(np.mean(hidden**2, -1, keepdims=True))
  features = np.asarray(jax.nn.gelu(x @ head["kernel"] + head["bias"])) * 64 / 32
  return features @ (head["out"] + head.get("lm_head", np.zeros((1, 32)))).T


@pytest.mark.parametrize(("rank", "mesh", "apart"), [(2, (1, 2, 2), False), (0, (1, 1, 1), True)])
def test_the_learner_and_the_sampler_read_the_same_values(rank, mesh, apart):
  decoder = tiny_decoder(lora_rank=rank, vocab_size=258)
  run = tiny_run(
    decoder, mesh, sampler_mesh=make_mesh(devices=jax.devices()[-1:]) if apart else None
  )
  run.params["heads"] = random_heads(run)
  heads, request = jax.device_get(run.params["heads"]), Request((4, 5, 6), (0,))
  guide = value_guide(run.params["heads"], 3.0)
  (done,) = run.generate([request], SamplingParams(6, keep_hidden=True, guide=guide))

  value = dense(heads["online"]["value"], done.hidden)
  slow = np.minimum(*(dense(head, done.hidden) for head in heads["slow"].values()))
  plain = plain_logprobs(decoder, jax.device_get(run.params["policy"]), (4, 5, 6), done.tokens)
  expected = picked(jax.nn.log_softmax(plain + 3 * (slow - value)), done.tokens)
  assert_allclose(done.logprobs, expected, atol=1e-4)
  assert np.abs(expected - picked(plain, done.tokens)).max() > 0.5

  outputs = run.outputs([episode(request.prompt, done.tokens)], ilql_objective())
  q1, q2 = (dense(heads["online"][name], done.hidden) for name in ("q1", "q2"))
  cql = -jax.nn.log_softmax(q1) - jax.nn.log_softmax(q2)
  for name, table in zip(OUTPUTS, (value + 0 * q1, q1, q2, slow, cql), strict=True):
    assert_allclose(outputs[name][0], picked(table, done.tokens), atol=1e-4)


def test_a_mesh_changes_no_gradient_and_the_slow_heads_get_none():
  episodes = [episode((1, 2, n), range(n, 2 * n), advantage=n / 9) for n in (3, 5, 9)]

  def gradient(mesh):
    run, objective = tiny_run(tiny_decoder(vocab_size=258), mesh), ilql_objective()
    run.params["heads"], run.coefficients = random_heads(run), dict(objective.coefficients)
    return Learner(run, objective, optax.sgd(1.0)).gradient(episodes)[0]

  alone, spread = gradient((1, 1, 1)), gradient((1, 2, 2))
  assert relative_error(spread["heads"], alone["heads"]) < 1e-5 > relative_error(spread, alone)
  assert spread["heads"]["online"]["q1"]["lm_head"].sharding.shard_shape((258, 32)) == (129, 16)
  assert not any(x.any() for x in jax.tree.leaves(alone["heads"]["slow"]))
  assert all(x.any() for x in jax.tree.leaves(alone["heads"]["online"]))


def test_the_slow_heads_follow_the_updated_ones():
  optimizer = ilql_objective(learning_rate=0.5, polyak=0.1).heads.optimizer
  weights = {"online": dict(value=0.0, q1=1.0, q2=2.0), "slow": dict(q1=0.0, q2=4.0)}
  weights = jax.tree.map(jnp.array, weights)
  steps, _ = optimizer.update(optax.tree.ones_like(weights), optimizer.init(weights), weights)
  new = optax.apply_updates(weights, steps)  # Adam's first step is the rate.
  assert_allclose(jax.tree.leaves(new), [0.5, 1.5, -0.5, 0.05, 3.75], atol=1e-5)


def ends_well(completions, **kwargs):
  return [float(text == "ax") for text in completions]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
  """On average `a` earns 0.25 and `b` 0.4, but after `a` a good choice earns 1."""
  folder = tmp_path_factory.mktemp("ilql")
  logged = [("ax", 1), *[("ay", 0)] * 3, *[("bx", 0.4)] * 4]
  rows = [{"prompt": "go", "response": text, "reward": reward} for text, reward in logged]
  changes = {
    "model": {"name": "scratch", "scratch": {"layers": 1, "width": 16, "heads": 2}},
    "data.train": write_rows(folder / "logged.jsonl", rows),
    "data.eval": write_rows(folder / "test.jsonl", [{"prompt": "go"}]),
    "data.validation": write_rows(folder / "validation.jsonl", [{"prompt": "og"}]),
    "reward.name": f"{__name__}:ends_well",
    "rollout": {"prompts_per_step": 8, "max_new_tokens": 4},
    "optimizer": {"learning_rate": 1e-2, "measure_spectrum_every": 0},
    "ilql": {"expectile": 0.9, "discount": 1.0, "polyak": 0.2, "learning_rate": 3e-3},
    "ilql.cql_coefficient": 1e-3,
    "value_guided.beta": 16.0,
    "eval": {"samples": 64, "every": 100},
    "checkpoint.every": 190,
    "rl.steps": 200,
    "mesh.data": 1,
  }
  rl_lm.train(changed(rl_lm.load_config("ilql"), changes), folder / "run")
  return folder / "run"


def test_values_reach_the_expectiles_and_guidance_takes_the_best_path(trained):
  last = read_lines(trained / "metrics.jsonl")[-1]
  # V(a) = 0.9 / (0.9 + 3 * 0.1) = 0.75, and V(start) = 0.9 * 0.75 + 0.1 * 0.4. Then come the
  # second token's states, and the end token's, whose values are the rewards.
  assert last["value"] == pytest.approx((0.715 + (0.75 + 0.4) / 2 + 0.325) / 3, abs=0.02)
  assert last["entropy"] > 0 and "eval/validation/reward" in last
  results = json.loads((trained / "eval.json").read_text())
  assert results["before"]["reward"] == 0 and results["after"]["reward"] > 0.9


def test_eval_and_sample_are_guided_but_the_export_is_not(trained, tmp_path, capsys, caplog):
  workdir = shutil.copytree(trained, tmp_path / "run")
  run = [f"--workdir={workdir}", f"--config={workdir}/config.json"]
  assert main(["--mode=eval", *run]) == 0
  assert json.loads((workdir / "eval.json").read_text())["after"]["reward"] > 0.9

  def share(*flags):
    capsys.readouterr()
    assert main(["--mode=sample", *run, "--prompt=go", *flags]) == 0
    lines = capsys.readouterr().out.splitlines()
    return np.mean([json.loads(line)["completion"] == "ax" for line in lines])

  assert share() > 0.9 and 0 < share("--config.value_guided.beta=0") < 0.3
  best = ["--config.eval.collector=value_guided,best_of_n", "--config.best_of_n.n=2"]
  assert main(["--mode=eval", *run, *best, f"--config.best_of_n.scorer={__name__}:ends_well"]) == 0
  assert json.loads((workdir / "eval.json").read_text())["after"]["best_of_1"] > 0.9
  assert "upper bound" in caplog.text and "no Q heads" not in caplog.text
  assert share(f"--config.model.name={workdir}/hf") < 0.3
  assert "hf/ holds only the behaviour model" in caplog.text


def test_a_resumed_run_is_the_unbroken_one(trained, tmp_path):
  workdir = shutil.copytree(trained, tmp_path / "run")
  for written_last in ("checkpoints/rl/200", "exports", "evaluations", "hf"):
    shutil.rmtree(workdir / written_last, ignore_errors=True)
  rl_lm.train(workdir / "config.json", workdir)
  assert read_lines(workdir / "metrics.jsonl") == read_lines(trained / "metrics.jsonl")
  resumed, unbroken = (json.loads((run / "eval.json").read_text()) for run in (workdir, trained))
  assert resumed["after"] == unbroken["after"]


POLICY = {"objective.name": "policy", "eval.collector": ""}


@pytest.mark.parametrize(
  ("changes", "message"),
  [
    ({"advantage.name": "grpo"}, "Set advantage.name=token_rewards"),
    ({"advantage.name": "reinforce_pp"}, "Set advantage.name=token_rewards"),
    ({"token_rewards.kl_coefficient": 0.1}, "Set logged.logprobs=True"),
    (POLICY, "Set logged.logprobs=True"),
    (POLICY | {"logged.logprobs": True, "advantage.name": "rloo"}, "group of one"),
    (POLICY | {"logged.logprobs": True, "advantage.name": "clipped_grpo"}, "group of one"),
    ({"ilql.expectile": 1.0}, "expectile must lie between"),
    ({"ilql.trace_decay": 1.5}, "trace_decay is 1.5, but must be from 0 to 1"),
    ({"ilql.polyak": 0.0}, "polyak must be above 0"),
    ({"ilql.cql_coefficient": -1.0}, "cql_coefficient is -1.0"),
    ({"objective.name": "policy"}, "reads the Q heads of objective.name=ilql"),
    ({"eval.collector": "best_of_n,value_guided"}, "name it first"),
    ({"value_guided.beta": float("inf")}, "beta must be finite"),
    ({"logged.reward_field": "score"}, "has no column 'score'"),
  ],
)
def test_mistakes_are_refused_before_anything_is_trained(changes, message, tmp_path):
  with pytest.raises(UserError, match=message):
    rl_lm.train(changed(rl_lm.load_config("ilql:tiny"), changes), tmp_path)
  assert not list(Path(tmp_path).glob("checkpoints/*/*"))
