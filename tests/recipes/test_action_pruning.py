import dataclasses
import shutil
import sys
import types

import numpy as np
import pytest

import rl_lm
from rl_lm.agents import ACTION_MASK, play
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands.sweep import main_figures
from rl_lm.commands.trained import find_trained
from rl_lm.config import changed
from rl_lm.errors import UserError
from rl_lm.recipes.action_pruning import ActionPruning, Tactic, Task
from rl_lm.recipes.action_pruning.evaluation import evaluate
from rl_lm.recipes.action_pruning.planners import CONTROLS, ModelPlanner, Recorded, Situation
from rl_lm.recipes.action_pruning.tasks import load_task
from rl_lm.recipes.action_pruning.teaching import Branches, demonstrations
from rl_lm.rollout.prompts import PromptEncoder
from tests.commands.conftest import read_lines
from tests.helpers import needs_extra, tiny_card

ANY = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def extra():
  needs_extra("nasim")


class Corridor:
  """From cell 0 to cell 3, at a cost of 1 a step. Action 0 waits, 1 walks, and 2 is invalid."""

  def __init__(self):
    from gymnasium.spaces import Discrete

    self.observation_space, self.action_space = Discrete(4), Discrete(3)

  def reset(self, *, seed):
    self.cell = 0
    return self.cell, {ACTION_MASK: [1, 1, 0]}

  def step(self, action):
    self.cell += action == 1
    return self.cell, -1, self.cell == 3, False, {ACTION_MASK: [1, 1, 0]}


def corridor(**changes):
  tactics = {
    "wait": Tactic("stay {here}", lambda *_: [1, 0, 1]),
    "go": Tactic("walk on", lambda *_: [0, 1, 0]),
    "fly": Tactic("is never valid", lambda *_: [0, 0, 1]),
  }
  task = Task(Corridor(), "Get out.", tactics, lambda cell, _: f"At {cell}.", lambda *_: ["go"])
  return dataclasses.replace(task, **changes)


def even_corridor():
  """A random model has no favourite among these names, and the prompts are as long as NASim's."""
  wait, go, _ = corridor().tactics.values()
  return corridor(goal=18 * "Get out. ", tactics={"no": wait, "go": go})


def pruned(planner, task=None, **options):
  return ActionPruning(**{"escape": 0.0, **options}).pruned(task or corridor(), planner)


def first_allowed(env, steps=np.inf, seed=0):
  return play(env, lambda _, mask: int(mask.argmax()), env.num_actions, seed, steps)


def always(name):
  return lambda situation, rng: (name,)


def model(sample, per_token=-0.5, limit=512):
  """A planner whose model gives every token one log-prob. Also returns its calls."""
  calls = []

  def logprobs(episodes):
    calls.append(episodes)
    return [np.full(len(episode.tokens), per_token) for episode in episodes]

  run = types.SimpleNamespace(logprobs=logprobs)
  return ModelPlanner(run, PromptEncoder(tiny_card().tokenizer), sample, limit), calls


def test_a_plan_lasts_until_its_steps_run_out_or_there_is_progress():
  planner = Recorded(always("go"), {0: "wait"})
  played = first_allowed(env := pruned(planner, plan_steps=4))
  assert played.actions.tolist() == [0, 0, 0, 0, 1, 1, 1]
  assert played.masks.tolist() == 4 * [[1, 0, 0]] + 3 * [[0, 1, 0]]
  assert played.observations[[0, 5]].tolist() == [[1, 0, 0, 0, 1, 0, 0], [0, 1, 0, 0, 0, 1, 0]]
  start = "Get out.\nTactics:\nwait: stay {here}\ngo: walk on\n"
  assert [situation.prompt for situation, _ in planner.choices] == [
    f"{start}{middle}\nReply with the name of the next tactic."
    for middle in (
      "At 0.",
      "At 0.\nThe last tactic, wait, made no progress.",
      "At 1.\nThe last tactic, go, made progress.",
      "At 2.\nThe last tactic, go, made progress.",
    )
  ]
  shares = {"tactic/wait": 4 / 7, "tactic/go": 3 / 7, "tactic/fly": 0, "unpruned": 0}
  assert env.take_shares() == shares


def test_an_emptied_mask_brings_a_new_plan_and_without_tactics_any_valid_action():
  tactics = {"start": Tactic("", lambda cell, _: [0, cell == 0, 0])}
  task = corridor(tactics=tactics, describe=lambda *_: "Always the same.")
  played = first_allowed(pruned(always("start"), task), 2)
  assert played.masks.tolist() == [[0, 1, 0], [1, 1, 0]]
  assert played.observations[:2, -1].tolist() == [1, 0]


def test_the_escape_keeps_a_bad_planner_from_ruling_out_the_solution():
  played = first_allowed(pruned(always("wait"), escape=0.2, plan_steps=1, max_episode_steps=1000))
  assert played.truncated and len(played.actions) == 1000
  assert played.masks[:, 1].mean() == pytest.approx(0.2, abs=0.04)


@pytest.mark.parametrize(
  "name, masks",
  [
    ("none", {(1, 1, 1)}),
    ("valid", {(1, 1, 0)}),
    ("union", {(1, 1, 0)}),
    ("random", {(1, 0, 0), (0, 1, 0)}),
    ("rule", {(0, 1, 0)}),
  ],
)
def test_the_controls_masks(name, masks):
  env = pruned(CONTROLS[name](corridor()))
  assert {tuple(env.reset(seed=seed)[1][ACTION_MASK]) for seed in range(10)} == masks


def test_the_model_scores_whole_replies_once_for_each_prompt():
  planner, calls = model(sample=False)
  situation = Situation("Which?", ("wait", "go"), None, {})
  # With the stop token the names have 5 and 3 bytes, so their scores differ by 1.
  np.testing.assert_allclose(planner.probabilities(situation), [0.2689, 0.7311], atol=1e-4)
  assert planner(situation, ANY) == ("go",)
  assert planner(Situation("And now?", ("wait",), None, {}), ANY) == ("wait",)
  assert [[len(reply.tokens) for reply in call] for call in calls] == [[5, 3]]
  sampler, rng = model(sample=True)[0], np.random.default_rng(0)
  drawn = [sampler(situation, rng) == ("go",) for _ in range(1000)]
  assert np.mean(drawn) == pytest.approx(0.7311, abs=0.04)


def test_a_group_differs_in_one_choice_and_is_paid_the_episodes_return():
  agent, (planner, _) = ActionPruning().new_agent(pruned(None), 0), model(True, per_token=0.0)
  # Only at cell 0 is there a choice, and a wait costs the plan's 5 steps.
  tactics = corridor().tactics | {"wait": Tactic("", lambda cell, _: [cell == 0, 0, 0])}
  task = corridor(tactics=tactics)
  collect = Branches(agent, lambda p: pruned(p, task), lambda run: planner, 16)
  groups = collect([None] * 12, types.SimpleNamespace(seed=0, step=0, version=0))
  for group in groups:
    assert len(group) == 16 and len({episode.context for episode in group}) == 1
    returns = {episode.text: episode.score.total for episode in group}
    earlier_waits = int(group[0].example.id.rpartition(" ")[2]) - 1
    assert returns["go"] == -3 - 5 * earlier_waits and returns["wait"] <= returns["go"] - 5
    assert group[0].metrics["entropy"] == pytest.approx(np.log(2))
  assert len({group[0].context for group in groups}) == 2


def test_the_rules_choices_become_demonstrations():
  agent, rule = ActionPruning().new_agent(pruned(None), 0), CONTROLS["rule"](corridor())
  shown = demonstrations(rule, agent, pruned, 4)
  assert [example.answer for example in shown] == 4 * ["go"]
  assert [example.prompt.splitlines()[4] for example in shown] == [f"At {n}." for n in "0120"]
  with pytest.raises(UserError, match="never had two tactics"):
    demonstrations(rule, agent, lambda planner: pruned(planner, escape=1.0), 1)


@pytest.mark.parametrize("limit, expected", [(9, [-3, 3, 1, 1]), (2, [-2, 2, 0, 1])])
def test_an_evaluations_figures(limit, expected):
  env = pruned(always("go"), max_episode_steps=limit)
  found = evaluate(ActionPruning().new_agent(env, 0), env, range(3), rl_lm.load_config("grpo"))
  assert [found[k] for k in ("reward", "steps", "terminated", "allowed_actions")] == expected


def test_nasims_smallest_scenario_and_its_best_episode():
  task = load_task("nasim/tiny")
  np.random.seed(1)
  observation, info = task.env.reset(seed=0)
  assert info[ACTION_MASK].tolist() == 6 * [True] + 12 * [False]

  def allowed():
    return [np.flatnonzero(t.allows(observation, info)).tolist() for t in task.tactics.values()]

  assert allowed() == [[4], [], []]
  seen, rewards = [], []
  for action in (4, 2, 16, 17, 10, 11):
    observation, reward, terminated, _, info = task.env.step(action)
    seen.append((allowed(), task.describe(observation, info)))
    rewards.append(reward)
  assert rewards == [-1, -1, -1, 99, -1, 99] and terminated
  assert seen[0] == ([[4], [5], [2]], "Open nodes: enter 1, raise 1, expand 1.")
  assert seen[1] == ([[4, 10, 16], [5], []], "Open nodes: enter 3, raise 1, expand 0.")
  assert np.random.rand() == np.random.RandomState(1).rand()  # Others' random numbers are intact.


@pytest.mark.parametrize("scenario", ["small", "medium", "small-gen"])
def test_the_tactics_leave_a_scenario_solvable(scenario):
  task = load_task(f"nasim/{scenario}")
  env = pruned(CONTROLS["union"](task), task)
  agent = ActionPruning().new_agent(env, 0)
  played, again = agent.play(env, 0), agent.play(env, 0)
  assert played.terminated and np.array_equal(played.observations, again.observations)


def test_a_superseded_scenario_is_refused():
  first, _ = load_task("nasim/tiny"), load_task("nasim/tiny-small")
  with pytest.raises(UserError, match="one scenario at a time"):
    first.env.reset(seed=0)


def test_a_users_task_trains_and_resumes_in_any_stage(tmp_path):
  task = {"task": "tests.recipes.test_action_pruning:even_corridor", "max_episode_steps": 40}
  keys = {"action_pruning": task, "checkpoint.every": 1, "mesh.data": 1}
  config = changed(rl_lm.load_config("action_pruning:tiny"), keys | {"rl.steps": 0})
  config.supervised.update(steps=1, batch_size=1)
  config.action_pruning.steps, config.rollout.prompts_per_step = 2, 2
  whole, broken = tmp_path / "whole", tmp_path / "broken"
  frozen = rl_lm.train(config, whole)
  assert find_trained(config, Workdir(whole), named=False).checkpoint.name == "supervised/1"
  shutil.copytree(whole, broken, ignore=shutil.ignore_patterns("hf", "evaluations", "eval.json"))
  shutil.rmtree(broken / "checkpoints/agent/2")
  config.rl.steps = 1
  results = rl_lm.train(config, whole)
  assert results["before"] == frozen["before"] and results["after"]["examples"] == 4
  assert main_figures(whole)["reward"] == results["after"]["reward"]
  assert rl_lm.train(config, broken) == results
  for log in ("agent/metrics.jsonl", "metrics.jsonl"):
    lines = read_lines(whole / log)
    assert lines == read_lines(broken / log) and all(line["grad_norm"] > 0 for line in lines)

  shutil.rmtree(broken / "checkpoints/agent")
  shutil.rmtree(broken / "checkpoints/rl")
  shutil.rmtree(broken / "hf")
  with pytest.raises(UserError, match=r"action_pruning\.escape was"):
    rl_lm.train(changed(config, {"action_pruning.escape": 0.5}), broken)


@pytest.mark.parametrize(
  "mistake, message",
  [
    (lambda: load_task("nasim/smal"), "Did you mean 'small'"),
    (lambda: load_task("builtins:len"), r"len\(\) failed: TypeError"),
    (lambda: load_task("builtins:dict"), "returned dict"),
    (lambda: ActionPruning(planner="onion"), "Did you mean 'union'"),
    (lambda: ActionPruning(escape=2.0), "escape is 2.0"),
    (lambda: ActionPruning(plan_steps=0), "plan_steps is 0"),
    (lambda: corridor(env=object()), "Discrete action space"),
    (
      lambda: corridor(env=types.SimpleNamespace(action_space=Corridor().action_space)),
      "needs an observation_space",
    ),
    (lambda: corridor(tactics={"go": print}), r"Tactic\(meaning, allows\)"),
    (lambda: CONTROLS["rule"](corridor(rule=None)), "a task that has a rule"),
    (lambda: first_allowed(pruned(CONTROLS["rule"](corridor(rule=lambda *_: "goo")))), "'go'"),
    (lambda: first_allowed(pruned(always("go"), corridor(describe=lambda *_: 3))), "return text"),
    (lambda: first_allowed(pruned(model(False, limit=9)[0])), "max_prompt_tokens is 9"),
    (
      lambda: first_allowed(pruned(always("x"), corridor(tactics={"x": Tactic("", lambda *_: 1)}))),
      "'x' gave a mask of shape",
    ),
  ],
)
def test_mistakes_are_named(mistake, message):
  with pytest.raises(UserError, match=message):
    mistake()


@pytest.mark.parametrize(
  "key, value, message",
  [
    ("data.eval", "task:sum_of_three", "ignores data.eval"),
    ("action_pruning.planner", "union", "no use"),
  ],
)
def test_settings_that_would_do_nothing_are_refused(key, value, message, tmp_path):
  with pytest.raises(UserError, match=message):
    rl_lm.train(changed(rl_lm.load_config("action_pruning:tiny"), {key: value}), tmp_path)


def test_a_missing_extra_is_named(monkeypatch):
  monkeypatch.setitem(sys.modules, "nasim", None)
  with pytest.raises(UserError, match=r"pip install '\.\[action_pruning\]'"):
    load_task("nasim/tiny")
