"""Sampling, scoring and training overlap, and yet no result depends on the clock."""

import signal
import threading
import time
from pathlib import Path
from string import ascii_letters

import jax
import numpy as np
import pytest

import rl_lm
from rl_lm import signals
from rl_lm.commands import models
from rl_lm.errors import UserError
from rl_lm.main import main
from rl_lm.objectives import ADVANTAGES, policy_objective
from rl_lm.optim import make_optimizer
from rl_lm.rewards import make_reward
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.sources import UniformSource
from rl_lm.rollout.workers import Worker
from rl_lm.sampling import Completion
from rl_lm.training.learner import Learner
from rl_lm.training.state import State
from tests.commands.conftest import command, read_lines, saved, varied
from tests.helpers import episode, picked, plain_logprobs

APART = {"mesh.sampler.devices": 1}
PATIENCE = 60  # Seconds after which a wait counts as a deadlock.


def stale(config, staleness=1, **keys):
  config.update_from_flattened_dict({"rollout.max_staleness": staleness, "data.eval": "", **keys})
  return config


def outcome(workdir):
  logs = [read_lines(Path(workdir, name)) for name in ("metrics.jsonl", "samples.jsonl")]
  return logs, Path(workdir, "hf/model.safetensors").read_bytes()


class Recorder:
  """A hook that keeps the weights after each step."""

  def __init__(self):
    self.weights = {}

  def __call__(self, run, metrics):
    self.weights[run.step] = jax.tree.map(np.array, run.params["policy"])


@pytest.mark.parametrize(("staleness", "keys"), [(0, {}), (0, APART), (1, APART), (2, {})])
def test_the_weights_are_those_of_a_plain_loop_with_that_lag(config, tmp_path, staleness, keys):
  stale(config, staleness, **{"rl.steps": 4, **keys})
  optimizer, examples = make_optimizer("adamw", 1e-2), []
  rl_lm.train(
    config,
    tmp_path / "run",
    optimizer=optimizer,
    source=lambda rows: examples.extend(rows) or UniformSource(rows),
    hooks=[recorder := Recorder()],
  )

  card, run, encode = models.open_model(stale(config, **{"mesh.sampler.devices": 0}), None)
  run.params["policy"] = models.initial_params(config, run)
  learner = Learner(run, policy_objective(), optimizer, 0.7, 8)
  State(learner, []).start()
  sampling = models.training_sampling(config, card.tokenizer)
  collect, versions = GroupCollector(encode, sampling, 4, make_reward(varied)), []
  for run.step in range(4):
    versions.append(jax.tree.map(jax.numpy.copy, run.params["policy"]))
    run.params["policy"] = versions[max(0, run.step - staleness)]
    groups = collect(UniformSource(examples).examples(2, run), run)
    run.params["policy"] = jax.tree.map(jax.numpy.copy, versions[-1])
    episodes = [
      e.with_columns(advantage=np.asarray(advantage, np.float32))
      for pair in zip(groups, ADVANTAGES["grpo"](groups), strict=True)
      for e, advantage in zip(*pair, strict=True)
    ]
    if staleness:
      episodes = [e.with_columns(old_logprob=e.columns["sampler_logprob"]) for e in episodes]
    learner.update(episodes)

  jax.tree.map(np.testing.assert_array_equal, recorder.weights[4], run.params["policy"])
  lines = read_lines(tmp_path / "run/metrics.jsonl")
  assert [line["staleness"] for line in lines] == [min(k, staleness) for k in range(4)]
  assert [line["mismatch"] > 1e-4 for line in lines] == [False, *[staleness > 0] * 3]


def test_the_three_stages_run_at_once_and_the_source_hears_back_late(config, tmp_path):
  """Batch 1 is scored only during step 1's hook, which in turn waits for batch 1 to be sampled."""
  training, scored, events = threading.Event(), threading.Event(), []

  def wrap(collect):
    def wrapped(examples, run):
      assert run.step != 1 or training.wait(PATIENCE)
      return collect(examples, run)

    return wrapped

  def reward(completions, **kwargs):
    if training.is_set():
      scored.set()
    return varied(completions)

  def hook(run, metrics):
    training.set()
    assert scored.wait(PATIENCE)

  class Source(UniformSource):
    def examples(self, count, run):
      events.append(f"ask {run.step} of {run.version}")
      return super().examples(count, run)

    def observe(self, groups):
      events.append("hear")

  config.rl.steps = 2
  seams = {"reward": reward, "collector": wrap, "hooks": [hook], "source": Source}
  rl_lm.train(stale(config, **APART), tmp_path / "run", **seams)
  assert events == ["ask 0 of 0", "ask 1 of 0", "hear", "ask 2 of 1", "hear"]


def test_on_shared_devices_a_batch_is_sampled_while_the_last_is_scored(config, tmp_path):
  sampled, waited = threading.Event(), []

  def wrap(collect):
    return lambda examples, run: (collect(examples, run), run.step and sampled.set())[0]

  def reward(completions, **kwargs):
    waited.append(sampled.wait(PATIENCE))
    return varied(completions)

  rl_lm.train(stale(config, **{"rl.steps": 1}), tmp_path / "run", reward=reward, collector=wrap)
  assert waited[:2] == [True, True]


class Counting:
  """A reward with state, whose scores depend on every call before."""

  calls = 0

  def __call__(self, completions, **kwargs):
    self.calls += 1
    return [x * self.calls % 5 for x in varied(completions)]

  def get_state(self):
    return self.calls

  def set_state(self, state):
    self.calls = state


async def once_more(example, turns):
  return "?" if len(turns) == 1 else None


def rebuilding(collect):
  """A collector that reads the scores, and returns lists of its own."""
  return lambda examples, run: [group[:3] for group in collect(examples, run)]


@pytest.mark.parametrize(
  ("keys", "seams"),
  [
    ({"trust_region.criterion": "max", "rollout.max_staleness": 2}, dict),
    ({"data.validation": "test.jsonl", "eval.every": 1, **APART}, lambda: {"reward": Counting()}),
    (
      {"rollout.stop_strings": tuple(ascii_letters), "rollout.reply_wait_tokens": 2},
      lambda: {"collector": rebuilding, "environment": once_more},
    ),
  ],
  ids=["exact mask", "stateful reward", "wrapper and turns"],
)
def test_a_resume_is_exact_after_an_end_and_after_a_signal(
  config, tmp_path, monkeypatch, keys, seams
):
  monkeypatch.chdir(tmp_path)
  stale(config, **{"rl.steps": 5, **keys})
  rl_lm.train(config, "whole", **seams())

  def stop(episodes, run):
    if run.step == 3:
      signal.raise_signal(signal.SIGTERM)
    return {}

  rl_lm.train(stale(config, **{**keys, "rl.steps": 1}), "run", **seams())
  config.rl.steps = 5
  with pytest.raises(SystemExit):
    rl_lm.train(config, "run", annotators=[stop], **seams())
  assert saved() == ["1", "3"]
  rl_lm.train(config, "run", **seams())
  assert outcome("run") == outcome("whole")
  if "environment" in seams():
    assert all(line["turns"] > 1 for line in read_lines(tmp_path / "run/metrics.jsonl"))


@pytest.mark.parametrize("keys", [{}, {"rollout__collector": f"{__name__}:rebuilding"}])
def test_a_reward_that_dies_ahead_stops_the_run_at_its_step_and_can_be_mended(
  project, capsys, keys
):
  flags = command(rollout__max_staleness=1, data__eval="", **keys)
  assert main([*flags, "--workdir=unbroken"]) == 0
  project.reward = lambda version, *args, **kwargs: 1 / 0 if version >= 2 else None
  assert main(flags) == 2 and saved() == ["2"]
  assert "Step 3: " in (log := capsys.readouterr().err) and "ZeroDivisionError" in log
  project.reward = None
  assert main(flags) == 0
  assert outcome("run") == outcome("unbroken")


@pytest.mark.parametrize("keys", [{}, APART])
def test_a_samplers_error_reaches_the_user_and_the_finished_steps_are_saved(
  config, tmp_path, monkeypatch, keys
):
  def failing(collect):
    return lambda examples, run: collect(examples, run) if run.step < fails_at else 1 / 0

  fails_at = 3
  monkeypatch.chdir(tmp_path)
  stale(config, **{"rl.steps": 5, **keys})
  with pytest.raises(ZeroDivisionError):
    rl_lm.train(config, "run", collector=failing)
  assert saved() == ["3" if keys else "2"]
  assert not {"sampling", "scoring"} & {thread.name for thread in threading.enumerate()}
  fails_at = 9
  rl_lm.train(config, "run", collector=failing)
  assert len(read_lines(Path("run/metrics.jsonl"))) == 5


def test_scores_that_a_signal_may_have_spoiled_are_computed_again_on_the_worker():
  def reward(completions, **kwargs):
    if spoiled := not signals.received():
      signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
      assert handled.wait(PATIENCE)
    return [0.0 if spoiled else 1.0]

  go, handled, worker = threading.Event(), threading.Event(), Worker("scoring", threaded=True)
  with signals.handled():
    with pytest.raises(signals.Terminated):
      scores = worker.submit(lambda: go.wait() and make_reward(reward)([episode([1], [2])]))
      go.set()
      for _ in range(100 * PATIENCE):  # One long wait would miss a signal that came as it began.
        time.sleep(0.01)
    handled.set()
    assert scores.result()[0].total == 1
  worker.stop(None)


def test_a_collector_that_miscounts_its_groups_is_told(config, tmp_path):
  def miscounting(collect):
    return lambda examples, run: run.score(make_reward(varied), [], len(examples))

  with pytest.raises(UserError, match="of 2 groups, but gave it 0"):
    rl_lm.train(stale(config), tmp_path / "run", collector=miscounting)


def test_a_collector_on_other_devices_cannot_use_the_learners(config, tmp_path):
  def scoring(collect):
    return lambda examples, run: run.logprobs(collect(examples, run)[0])

  with pytest.raises(UserError, match="can only sample from the policy"):
    rl_lm.train(stale(config, **APART), tmp_path / "run", collector=scoring)


class PlainEngine:
  """A generator with no cache and no batch, which answers last to first."""

  def __init__(self, decoder, tokenizer, mesh):
    self.decoder = decoder

  def stream(self, params, requests, sampling):
    for index, request in reversed(list(enumerate(requests))):
      random, tokens = np.random.default_rng(request.seed), []
      for _ in range(2):
        found = plain_logprobs(
          self.decoder, params, request.prompt, [*tokens, 0], sampling.temperature
        )
        tokens.append(int(np.argmax(found[-1] + random.gumbel(size=found.shape[1]))))
      logprobs, zeros = np.asarray(picked(found, tokens)), np.zeros(2, np.int32)
      yield index, Completion(np.int32(tokens), zeros == 0, zeros, logprobs, zeros, None, True)


def test_another_engine_can_sample(config, tmp_path):
  config.rollout.generator = f"{__name__}:PlainEngine"
  rl_lm.train(stale(config, **APART), tmp_path / "run")
  first, second, _ = read_lines(tmp_path / "run/metrics.jsonl")
  assert first["length"] == 2 and first["grad_norm"] > 0
  assert first["mismatch"] < 1e-5 < second["mismatch"]
