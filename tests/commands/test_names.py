"""Seams by name, with options from their own sections, and the methods that are built of them."""

import dataclasses
import json
import re
from pathlib import Path

import pytest

import rl_lm
from rl_lm import command_line
from rl_lm.commands import datasets, names, resolve
from rl_lm.commands.catalog import BUILT_IN
from rl_lm.commands.datasets import pair_limit
from rl_lm.config import SEAM_KEYS, changed
from rl_lm.errors import UserError
from rl_lm.judge_options import keys_needing_trust
from rl_lm.main import main
from rl_lm.recipes.rlvr import warm_start
from rl_lm.rollout.seams import Stateful
from rl_lm.types import Objective
from tests.commands.conftest import command, read_lines
from tests.helpers import episode

HERE = "tests.commands.test_names"


@dataclasses.dataclass
class Counter:
  """A hook with an option."""

  by: int = 1

  def __call__(self, run, metrics):
    return {"count": run.step * self.by}


def scaled(*, scale=1.0):
  """Makes an objective with a coefficient."""
  return Objective(lambda stats, batch, coefficients: (0.0, {}), coefficients={"scale": scale})


def offset(episodes, by=0.0, **kwargs):
  return [by] * len(episodes)


def keywords_only(*, completions):
  return [2.0] * len(completions)


class Tallying:
  needs_reference, count = True, 0

  def __call__(self, run, metrics, by=1):
    self.count += by

  def get_state(self):
    return self.count

  def set_state(self, state):
    self.count = state


tallying = Tallying()


def longest(groups, run):
  return {"longest": max(len(e.tokens) for group in groups for e in group), "none": float("nan")}


def failing(groups, run):
  return {"ratio": 1 / 0}


def clashing(groups, run):
  return {"correct": 1.0}


@dataclasses.dataclass
class Suffixed:
  suffix: str = ""

  def __call__(self, row):
    return row | {"question": row["question"] + self.suffix}


def only_warm(job, *, share=0.0, later=0):
  warm_start(job)
  return {}


vars(only_warm).update(warm_start_keys=("only_warm.share",))


def parsed(*flags):
  return command_line.parse(["--config=grpo", "--workdir=unused", *flags], "").config


@pytest.mark.parametrize("key", BUILT_IN)
def test_every_built_in_name_exists(key):
  assert key in SEAM_KEYS
  assert all(callable(names.find(key, name)) for name in BUILT_IN[key])


def test_a_named_seams_options_can_be_set_by_flag_or_in_python():
  keys = {"rl.hooks": (f"{HERE}:Counter",), "Counter.by": 3}
  flags = [f"--config.{key}={value}" for key, value in keys.items()]
  for config in (parsed(*flags), changed(rl_lm.load_config("grpo"), keys)):
    assert names.seam(config, "rl.hooks", config.rl.hooks[0]) == Counter(3)


def test_a_row_function_takes_options(config):
  config = changed(config, {"data.row_function": f"{HERE}:Suffixed", "Suffixed.suffix": "?"})
  assert datasets.read_source(config, config.data.train, "train", None)[1].prompt == "1+1=?"


def test_figures_join_the_results_but_replace_none(finished, capsys):
  evaluate = ["--mode=eval", "--config.rollout.ignore_eos"]
  assert main(command(*evaluate, eval__figures=(f"{HERE}:longest",))) == 0
  after = json.loads(Path("run/eval.json").read_text())["after"]
  assert (after["longest"], after["none"]) == (8, None)
  assert re.search(r"longest +8.000", capsys.readouterr().out)
  assert main(command(*evaluate, eval__figures=(f"{HERE}:clashing",))) == 2
  assert "eval.figures gave correct" in capsys.readouterr().err
  assert main(command(*evaluate, eval__figures=(f"{HERE}:failing",))) == 2
  assert "failing failed: ZeroDivisionError" in capsys.readouterr().err


def test_a_recipes_keys_that_shape_the_warm_start_are_fixed_once_it_has_begun(project, capsys):
  keys = {"recipe": f"{HERE}:only_warm", "supervised__steps": 1}
  assert main(command(**keys, only_warm__share=0.5)) == 0
  assert main(command(**keys, only_warm__share=0.5, only_warm__later=2)) == 0
  assert main(command(**keys, only_warm__share=0.6)) == 2
  assert "only_warm.share was '0.5' and is now '0.6'" in capsys.readouterr().err


def test_functions_get_their_options_and_may_make_the_seam():
  config = parsed(
    *(f"--config.objective.name={HERE}:scaled", "--config.scaled.scale=0.5"),
    *(f"--config.reward.name=2*{HERE}:offset, overlong", "--config.offset.by=3"),
    *("--config.overlong.buffer=4", "--config.rollout.max_new_tokens=20"),
  )
  assert resolve.objective_of(config).coefficients == {"scale": 0.5}
  scores = resolve.reward_of(config)([episode([1], [1] * n) for n in (16, 18, 20)])
  assert [score.total for score in scores] == [6, 5.5, 5]


def test_only_a_method_that_reads_pairs_limits_their_length():
  limits = {n: pair_limit(rl_lm.load_config(n)) for n in ("dpo", "rlhf", "ppo", "rlaif")}
  assert limits == {"dpo": 512, "rlhf": 512, "ppo": 0, "rlaif": 0}


def test_a_reward_of_keywords_is_not_taken_for_the_maker_of_one():
  reward = resolve.reward_of(parsed(f"--config.reward.name={HERE}:keywords_only"))
  assert reward([episode([1], [1])])[0].total == 2


def test_options_leave_a_seams_state_and_attributes_in_sight():
  config = parsed(f"--config.rl.hooks=('{HERE}:tallying',)", "--config.tallying.by=2")
  hook = names.seam(config, "rl.hooks", config.rl.hooks[0])
  assert isinstance(hook, Stateful) and hook.needs_reference
  hook.set_state(5)
  hook(None, {})
  assert hook.get_state() == 7


def test_a_judges_keys_need_trust_in_a_section_of_any_name():
  values = {"critic.factory": "trap.py:f", "critic.url": "", "teacher.factory": "unread.py:f"}
  assert keys_needing_trust(values) == ["critic.factory"]


@pytest.mark.parametrize(
  ("mode", "key"),
  [
    *(("plan", key) for key in ("advantage.name", "objective.ratio", "rollout.collector")),
    *((mode, "objective.critic") for mode in ("eval", "sample", "export")),
    ("sample", "best_of_n.scorer"),
    ("eval", "eval.figures"),
    ("sample", "tools.functions"),
  ],
)
def test_a_saved_config_names_no_seam_that_a_mode_would_load_unasked(mode, key, tmp_path):
  keys = {
    "eval.collector": "best_of_n",
    key: ("trap.py:f",) if key == "eval.figures" else "trap.py:f",
  }
  write(changed(rl_lm.load_config("tools"), keys), tmp_path)
  (tmp_path / "checkpoints").mkdir()
  (tmp_path / "checkpoints/run.json").touch()
  with pytest.raises(UserError, match=f"names code as {key}"):
    command_line.parse([f"--mode={mode}", f"--workdir={tmp_path}"], "")


@pytest.mark.parametrize(
  ("flags", "message"),
  [
    ("grpo gae.discount=0.9", "no key gae.discount. No key names a seam 'gae'"),
    ("grpo optimizer.lr=0.1", "Did you mean 'optimizer.learning_rate'?"),
    ("gpro", "Did you mean 'grpo'?"),
    ("grpo,dapo", "use --mode=sweep --vary=config=grpo,dapo"),
    ("grpo math.discount=0.9", "no key math.discount"),
    ("ppo gae.discont=0.9", "gae has no option 'discont'. Did you mean 'discount'?"),
    ("ppo gae.discount=2", "advantage.name: discount must be from 0 to 1"),
    ("grpo advantage.name=gae", "Set objective.critic=value_head"),
    ("ppo advantage.name=grpo", "would ignore objective.critic"),
    ("ppo advantage.name=reinforce_pp", "would ignore objective.critic"),
    ("ppo advantage.name=grpo objective.critic= gae.discount=0.5", "switches gae off"),
    (f"grpo reward.name={HERE}:offset offset.bye=1", "offset has no option 'bye'"),
    ("grpo objective.name=dpo", "Set rollout.collector=pairs"),
    ("dapo rollout.group_size=1", "A group of one is never mixed"),
    ("grpo advantage.name=gaee", "Did you mean 'gae'?"),
    ("grpo objective.surrogate=cispo cispo.cap=big", "cispo.cap is 'big', but must be a value"),
    ("dapo overlong.buffer=1000", "buffer must be from 1 to max_new_tokens"),
    ("dapo dynamic_sampling.rounds=0", "rounds must be at least 1"),
    (f"dapo objective.name={HERE}:scaled", "reads objective.clip_high, objective.surrogate,"),
    ("dpo objective.clip_high=0.3", "Only objective.name=policy reads objective.clip_high,"),
    ("dpo objective.reduction=sequence_mean", "reads objective.reduction,"),
    ("dpo trust_region.max_threshold=0.1", "reads trust_region.max_threshold,"),
  ],
)
def test_a_mistake_is_named_and_nothing_is_written(flags, message, tmp_path, capsys):
  name, *keys = flags.split()
  flags = [f"--config={name}:tiny", f"--workdir={tmp_path}", *(f"--config.{key}" for key in keys)]
  assert main(flags) == 2
  assert message in " ".join(capsys.readouterr().err.split())
  assert not (tmp_path / "config.json").exists()


def test_a_critic_a_reference_and_refills_resume_exactly_under_staleness(config, tmp_path):
  keys = {
    "advantage.name": "gae",
    "gae.kl_coefficient": 0.1,
    "objective.critic": "value_head",
    "value_head.learning_rate": 0.01,
    "rollout": {"collector": "dynamic_sampling", "max_staleness": 1, "group_size": 2},
    "rl.steps": 4,
  }
  config = changed(config, keys)
  rl_lm.train(config, tmp_path / "whole")
  rl_lm.train(changed(config, {"rl.steps": 2}), tmp_path / "parts")
  rl_lm.train(rl_lm.load_config(write(config, tmp_path)), tmp_path / "parts")
  lines = read_lines(tmp_path / "whole/metrics.jsonl")
  assert lines == read_lines(tmp_path / "parts/metrics.jsonl")
  assert lines[0]["value"] == 0 < lines[-1]["value"]
  assert abs(lines[0]["reference_kl"]) < 1e-4 < abs(lines[-1]["reference_kl"])
  assert max(line["sampling/rounds"] for line in lines) > 1
  with pytest.raises(UserError, match=r"gae\.kl_coefficient was 0\.1 and is now 0\.2"):
    rl_lm.train(changed(config, {"gae.kl_coefficient": 0.2}), tmp_path / "parts")


def write(config, folder):
  (path := folder / "config.json").write_text(json.dumps(config.to_dict()))
  return path
