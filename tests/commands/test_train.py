"""`rl_lm.train` from end to end."""

import collections
import json
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import rl_lm
from rl_lm import sandbox
from rl_lm.config import check_config, shipped_configs, shrink
from rl_lm.errors import UserError
from rl_lm.objectives import group_advantage
from tests.commands import test_combinations
from tests.commands.conftest import assert_trained, read_lines, varied, write_rows
from tests.helpers import needs_extra, needs_program


class Interrupt:
  """A hook with state, which stands in for a crash at the end of one step."""

  def __init__(self, at=None):
    self.at, self.calls = at, 0

  def __call__(self, run, metrics):
    if run.step == self.at:
      raise InterruptedError
    self.calls += 1
    run.coefficients["kl"] *= 2
    return {"calls": self.calls, "kl_coefficient": run.coefficients["kl"]}

  def get_state(self):
    return self.calls

  def set_state(self, state):
    self.calls = state


def outputs(workdir):
  names = ("hf/model.safetensors", "samples.jsonl", "eval.json")
  return [read_lines(workdir / "metrics.jsonl"), *((workdir / n).read_bytes() for n in names)]


def test_a_run_learns_and_writes_the_documented_files(config, tmp_path, capsys):
  config.rl.steps = 25
  config.rollout.group_size = 32
  config.log.profile_step = 2
  config.data.validation = write_rows(tmp_path / "v.jsonl", [{"question": "v"}])
  config.data.eval = f"near={config.data.eval},far=task:sum_of_three"
  config.data.task.eval_examples = 6
  config.eval.update(every=10, samples=4, pass_at=(1, 4))
  results = rl_lm.train(config, out := tmp_path / "run")

  assert results == json.loads((out / "eval.json").read_text())
  before, after = results["before"], results["after"]
  assert after["reward"] > before["intervals"]["reward"][1]
  graded = json.loads((out / "evaluations/test-25.json").read_text())["samples"]["near"]
  assert after["correct"] == pytest.approx(np.mean([[s["reward"] >= 1 for s in g] for g in graded]))
  assert [(name, s["examples"]) for name, s in after["sets"].items()] == [("near", 3), ("far", 6)]
  assert after["examples"] == 3 and after["pass@4"] >= after["pass@1"]
  lines = read_lines(out / "metrics.jsonl", timings=True)
  assert [line["step"] for line in lines] == list(range(1, 26))
  assert all({"reward", "entropy", "completion_tokens", "step_seconds"} <= set(x) for x in lines)
  assert [line["step"] for line in lines if "eval/validation/reward" in line] == [10, 20]
  best = max(lines, key=lambda line: line.get("eval/validation/reward", -1))["step"]
  record = json.loads((out / "checkpoints/rl/25/record.json").read_text())
  assert record["best"]["step"] == best and (out / f"checkpoints/rl/{best}").is_dir()
  assert not any("near" in key for line in lines for key in line)
  assert max(line.get("mismatch", 0) for line in lines) < 1e-5
  assert len(read_lines(out / "samples.jsonl")) == 25 * 64
  assert rl_lm.load_config(out / "config.json").to_dict() == config.to_dict()
  assert b"entropy" in next(out.glob("tensorboard/rl/events*")).read_bytes()
  (trace,) = out.glob("tensorboard/rl/plugins/profile/*/*.xplane.pb")
  assert b"_add_gradient" in trace.read_bytes()
  assert "<svg" in (out / "report.html").read_text()
  assert re.search(r"before +after", capsys.readouterr().out)


def test_resume_is_exact_in_the_middle_of_an_epoch_and_at_its_end(config, tmp_path):
  config.optimizer.update(name="iso_adamw", warmup_steps=2, decay="cosine")
  config.objective.kl_coefficient = 0.01
  config.trust_region.criterion = "combined"
  config.rl.update(steps=6, minibatches=2, epochs=2)
  config.checkpoint.every = 1
  rl_lm.train(config, tmp_path / "whole", hooks=[Interrupt()])

  # An epoch is three steps. The second crash leaves a logged step that has no checkpoint.
  for crash, every in ((3, 1), (5, 3)):
    config.checkpoint.every = every
    with pytest.raises(InterruptedError):
      rl_lm.train(config, tmp_path / "broken", hooks=[Interrupt(crash)])
  assert len(read_lines(tmp_path / "broken/metrics.jsonl")) == 4
  rl_lm.train(config, tmp_path / "broken", hooks=[Interrupt()])
  assert outputs(tmp_path / "broken") == outputs(tmp_path / "whole")
  last = read_lines(tmp_path / "broken/metrics.jsonl")[-1]
  assert (last["calls"], last["kl_coefficient"]) == (6, 0.64)
  assert last["spectrum_drift"] < 1e-5 and last["kl"] > 0


def test_rollout_options_reach_the_sampler(config, tmp_path):
  config.model.dtype = "bfloat16"
  config.rollout.update(ignore_eos=True, max_new_tokens=40, collector="resample_flat")
  config.rollout.stop_strings = tuple("abcdefghijklmnop")
  episodes = []

  def keep(found, run):
    episodes.extend(found)
    return {}

  def once_more(example, turns):
    return "?" if len(turns) == 1 else None

  rl_lm.train(config, tmp_path / "run", environment=once_more, annotators=[keep])
  finished = [e for e in episodes if not e.truncated]
  assert finished
  assert all(e.text[-1] in config.rollout.stop_strings for e in finished)
  assert all(e.turns[-1] == 1 and (~e.chosen).sum() == 1 for e in finished)
  assert any(256 in e.tokens[:-1] for e in episodes)
  assert all(0 < line["mismatch"] < 0.05 for line in read_lines(tmp_path / "run/metrics.jsonl"))


def test_iso_moves_the_exported_weights_but_not_their_singular_values(config, tmp_path):
  config.optimizer.name = "iso_muon"
  exports = []
  for config.rl.steps in (0, 3):
    rl_lm.train(config, tmp_path / "run")
    exports.append(safetensors.numpy.load_file(tmp_path / "run/hf/model.safetensors"))
  names = [name for name in exports[0] if "_proj" in name]
  assert len(names) == 7
  for name in names:
    before, after = (np.linalg.svd(np.float64(x[name]), compute_uv=False) for x in exports)
    assert np.abs(after - before).max() < 1e-5 * before[0]
    assert np.linalg.norm(exports[1][name] - exports[0][name], 2) > 1e-3 * before[0]


def test_a_misspelt_key_in_a_config_object_is_refused(config, tmp_path):
  with config.unlocked():
    config.optimizer.learning_rat = 1.0
  with pytest.raises(UserError, match=r"Did you mean 'optimizer\.learning_rate'"):
    rl_lm.train(config, tmp_path / "run")


@pytest.mark.parametrize(
  ("keys", "passes"),
  [({}, []), ({"rl.epochs": 2}, ["old"]), ({"objective.kl_coefficient": 0.1}, ["reference"])],
)
def test_only_the_passes_and_models_that_are_used_exist(config, tmp_path, keys, passes):
  def look(episodes, run):
    found = [name for name in ("old", "reference") if f"{name}_logprob" in episodes[0].columns]
    assert found == passes and ("reference" in run.params) == ("reference" in passes)
    for name in passes:
      columns = episodes[0].columns
      np.testing.assert_allclose(columns[f"{name}_logprob"], columns["sampler_logprob"], atol=1e-5)
    raise SystemExit

  config.update_from_flattened_dict({"data.eval": "", **keys})
  with pytest.raises(SystemExit):
    rl_lm.train(config, tmp_path / "run", annotators=[look])


def test_compiled_programs_are_kept_in_the_users_cache(tmp_path):
  code = (
    "import jax; from rl_lm.commands import models; models._keep_compiled_programs();"
    "jax.config.update('jax_persistent_cache_min_compile_time_secs', 0); jax.jit(abs)(1.0)"
  )
  environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path)}
  del environment["JAX_COMPILATION_CACHE_DIR"]
  subprocess.run([sys.executable, "-c", code], env=environment, check=True)
  assert any((tmp_path / "rl_lm/jax").iterdir())


def test_every_seam_is_a_plain_argument(config, tmp_path):
  observed = []

  class FirstOnly:
    def __init__(self, examples):
      self.first = examples[0]

    def examples(self, count, run):
      return [self.first] * count

    def observe(self, groups):
      observed.append([len(group) for group in groups])

  def loss(stats, batch, coefficients):
    weights = batch.weight * batch.advantage * batch.columns["three"]
    return -jnp.sum(
      weights * stats.logprob / jax.lax.stop_gradient(stats.logprob), where=batch.mask
    ), {}

  rl_lm.train(
    config,
    out := tmp_path / "run",
    reward=[(varied, 0.5), lambda completions: [1.0] * len(completions)],
    source=FirstOnly,
    collector=lambda inner: lambda examples, run: [g[:3] for g in inner(examples, run)],
    annotators=[lambda episodes, run: {"three": [3.0 * e.chosen for e in episodes]}],
    advantage=group_advantage(lambda rewards: np.full_like(rewards, 2)),
    objective=loss,
    optimizer=optax.sgd(0.1),
  )
  assert observed == [[3, 3]] * 3
  with pytest.raises(UserError, match="the argument advantage was '"):
    rl_lm.train(config, out)
  assert {line["example"] for line in read_lines(out / "samples.jsonl")} == {"train.jsonl:1"}
  for line in read_lines(out / "metrics.jsonl"):
    assert line["loss"] == pytest.approx(-6)
    assert line["reward"] == pytest.approx(0.5 * line["reward/varied"] + 1)


def test_a_prompt_over_the_limit_is_dropped_and_one_at_it_is_whole(config, tmp_path, caplog):
  config.rollout.max_prompt_tokens = 10
  config.data.train = write_rows(tmp_path / "t.jsonl", [{"prompt": "x" * n} for n in (10, 11)])
  seen = set()

  def note_contexts(episodes, run):
    seen.update(run.tokenizer.decode(e.context) for e in episodes)
    return {}

  rl_lm.train(config, tmp_path / "run", annotators=[note_contexts])
  assert seen == {"x" * 10}
  assert "Dropped 1 of the 2 prompts of data.train" in caplog.text


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.usefixtures("own_programs")
def test_each_program_compiles_once_for_each_shape(config, tmp_path, caplog, devices):
  rows = [{"prompt": "x" * length} for length in (3, 9, 20, 31, 40, 50, 60)]
  config.data.update(train=write_rows(tmp_path / "t.jsonl", rows), eval="")
  config.rollout.update(prompts_per_step=3, group_size=8)
  config.optimizer.name = "iso_adamw"
  config.objective.entropy_coefficient = 0.01
  config.rl.steps, config.mesh.fsdp = 8, devices

  def retune(run, metrics):
    run.coefficients["clip_high"] += 0.01

  def shorten(inner):
    return lambda examples, run: inner(examples[: 1 if run.step == 7 else None], run)

  with jax.log_compiles(), caplog.at_level(logging.WARNING):
    rl_lm.train(config, tmp_path / "run", hooks=[retune], collector=shorten)
  programs = re.findall(
    r"Compiling jit\((_\w+)\) with global shapes and types (.*)\. Arg", caplog.text
  )
  ours = [p for p in programs if re.fullmatch("_(step|add_gradient|.*_program)", p[0])]
  assert len(ours) == len(set(ours))
  counts = collections.Counter(name for name, _ in ours)
  assert counts["_step"] == 1
  assert all(1 <= counts[name] <= 3 for name in ("_add_gradient", "_decode_program"))


# Each of these tests trains the config to its end, so it is not run again here.
RUN_ELSEWHERE = {
  "quickstart": "commands.test_quickstart:test_the_quickstart_learns_to_abstain_selectively",
  "frontier": "colabs.test_notebooks:test_it_runs_and_shows_its_results",
  "gr2": "recipes.gr2.test_reranking:test_a_run_that_stops_in_each_stage_ends_as_an_unbroken_one",
  "prpo": "recipes.test_prpo:test_a_run_fires_the_pooled_term_resumes_exactly_and_evaluates",
  "rlaif_direct": "recipes.test_rlaif:test_a_run_keeps_no_key_and_may_move_to_another_server",
  "rlsf": "recipes.test_rlsf:test_both_tiny_configs_train",
  "rlsf_dpo": "recipes.test_rlsf:test_both_tiny_configs_train",
  "sequential_rec": (
    "recipes.test_sequential_rec:test_the_tiny_config_trains_resumes_exactly_and_evaluates"
  ),
}
# test_combinations.py trains these, and their tiny variants add nothing to grpo's. ARMOR's does.
COMBINED = [name for name in test_combinations.CONFIGS if name not in ("grpo", "armor")]


@pytest.mark.parametrize("name", RUN_ELSEWHERE)
def test_a_config_that_is_not_run_here_has_a_test_of_its_own(name):
  module, test = RUN_ELSEWHERE[name].split(":")
  source = (Path(__file__).parents[1] / f"{module.replace('.', '/')}.py").read_text()
  assert f"def {test}(" in source and name in source
  check_config(rl_lm.load_config(f"{name}:tiny"))


@pytest.mark.parametrize("name", COMBINED)
def test_a_config_of_the_combinations_shrinks_as_grpo_does(name):
  shrunk = shrink(rl_lm.load_config(name), "tiny")
  assert rl_lm.load_config(f"{name}:tiny").to_dict() == shrunk.to_dict()
  check_config(shrunk)


@pytest.mark.parametrize("name", sorted(shipped_configs().keys() - {*RUN_ELSEWHERE, *COMBINED}))
def test_every_other_shipped_config_runs_in_small(name, tmp_path, quick_warm_starts):
  config = rl_lm.load_config(f"{name}:tiny")
  config.mesh.data = 1
  if config.data.train.startswith("task:gym."):
    needs_extra("reasoning_gym")
  if config.reward.name == "retrieval" or "search" in config:
    needs_extra("bm25s")
  if config.reward.name == "code" and sandbox.fault():
    pytest.skip(sandbox.fault())
  if "action_pruning" in config:
    needs_extra("nasim")
  if "verifier" in config:
    needs_program("dafny")
  rl_lm.train(config, tmp_path)
  assert_trained(tmp_path)
