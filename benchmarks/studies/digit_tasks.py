"""Three tasks and a small base model, which several studies share.

A prompt such as `3817c=` has four digits and one of its task's four letters, which stands for a
number from 0 to 3. Two tasks rotate the digits that far, and the other adds it to the first digit.
The base model was shown the right answer 30% of the time and one wrong one 50%, so it has the
skills, and merely sharpening it makes it worse.
"""

import itertools
import json
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

import rl_lm
from rl_lm.checkpoints.files import read_json, write_bytes
from rl_lm.checkpoints.store import Checkpoint
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands import datasets, models, resolve
from rl_lm.commands.evaluators import evaluator_of
from rl_lm.config import changed
from rl_lm.evaluation.studies import Figures
from rl_lm.types import PyTree

SEEDS = (0, 1, 2)
_SPLITS = {"validation": slice(256), "test": slice(256, 768), "train": slice(768, None)}


class _Task(NamedTuple):
  letters: str
  answer: Callable[[str, int], str]
  slips: Sequence[int]  # The odds that the base is shown a number too high by 0, 1, 2 or 3.


def _rotate(digits: str, by: int) -> str:
  return digits[by:] + digits[:by]


_TASKS = {
  "rotate": _Task("abcd", _rotate, (3, 5, 1, 1)),
  "add": _Task("klmn", lambda digits, by: str(int(digits[0]) + by), (3, 5, 1, 1)),
  "rotate_too": _Task("wxyz", _rotate, (3, 1, 1, 5)),
}
SEPARATE = ("rotate", "add")
OPPOSED = ("rotate", "rotate_too")  # One skill, which each expert corrects the other way.


def ends_right(completions: Sequence[str], answer: Sequence[str], **_: Any) -> list[float]:
  """The reward. Working may come before the answer."""
  pairs = zip(completions, answer, strict=True)
  return [float(text.split()[-1:] == [gold]) for text, gold in pairs]


def write_rows(path: Path, rows: Iterable[Mapping[str, str]]) -> None:
  write_bytes(path, "".join(json.dumps(row) + "\n" for row in rows).encode())


def _write_data(folder: Path, seed: int) -> Figures:
  draws = random.Random(seed)
  numbers = ["".join(digits) for digits in itertools.permutations("123456789", 4)]
  draws.shuffle(numbers)

  def row(task: str, number: str, slips: Sequence[int] = (1, 0, 0, 0)) -> dict[str, str]:
    place, letter = draws.choice(list(enumerate(_TASKS[task].letters)))
    by = (place + draws.choices(range(4), slips)[0]) % 4
    answer = _TASKS[task].answer(number, by)
    return {"question": f"{number}{letter}=", "answer": answer, "worked": f"by {by} {answer}"}

  for task, (split, part) in itertools.product(_TASKS, _SPLITS.items()):
    rows = (row(task, number) for number in numbers[part])
    write_rows(folder / f"{task}_{split}.jsonl", rows)
  pairs = itertools.product(_TASKS, numbers[_SPLITS["train"]] * 4)
  write_rows(folder / "base.jsonl", (row(task, n, _TASKS[task].slips) for task, n in pairs))
  return {}


def checkpoints(workdir: Path) -> dict[int, Checkpoint]:
  """Returns those of a run with one stage, by step, in order."""
  found = {int(saved.path.name): saved for saved in Workdir(workdir).store.all()}
  return {step: found[step] for step in sorted(found) if step}


class Testbed:
  """Trains the base model in `folder`, and scores any weights of its shape.

  Attributes:
    config: Dr.GRPO from the base model, with no data yet.
    base: That model's weights.
  """

  def __init__(self, folder: Path) -> None:
    self.folder = folder
    # As a trial, so that of several processes only one writes.
    rl_lm.sweep("grpo", folder / "data", {"rows": _write_data}, [0])
    self.data = folder / "data/rows/seed_0"
    config = rl_lm.load_config("grpo")
    config.reward.update(name=f"{__name__}:ends_right", timeout=0.0)
    config.rollout.update(prompts_per_step=32, max_new_tokens=10, max_rows=256)
    config.rl.update(steps=90, microbatch_tokens=512)
    config.advantage.name = "dr_grpo"
    config.optimizer.update(learning_rate=5e-4, measure_spectrum_every=0)
    config.checkpoint.every = config.log.groups = 0
    training = {
      "model.name": "scratch",
      "data.train": str(self.data / "base.jsonl"),
      "supervised": {"steps": 700, "batch_size": 48},
      "supervised.optimizer": {"name": "muon", "learning_rate": 1e-2, "decay": "cosine"},
      "rl.steps": 0,
    }
    run = rl_lm.sweep(config, folder / "base", {"base": training}, [0]).folders["base"][0]
    self.config = changed(config, {"model.name": str(run / "hf")})
    _, self._run, self._encode = models.open_model(self.config, None)
    self.base = jax.device_get(models.initial_params(self.config, self._run))

  def train(self, name: str, changes: Mapping[str, Mapping[str, Any]]) -> dict[int, list[Path]]:
    """Trains an expert for each task in `changes`, with its keys. Returns each seed's workdirs."""
    every = {"checkpoint.every": 3, "checkpoint.keep": 100}
    arms = {
      task: {"data.train": str(self.data / f"{task}_train.jsonl"), **every, **keys}
      for task, keys in changes.items()
    }
    runs = rl_lm.sweep(self.config, self.folder / "experts" / name, arms, SEEDS).folders
    return {seed: [runs[task][seed] for task in changes] for seed in SEEDS}

  def weights(self, checkpoint: Checkpoint) -> PyTree:
    """Returns a checkpoint's weights."""
    trees = checkpoint.load({"policy.params": self._run.abstract_params})
    return jax.device_get(trees["policy.params"])

  def sample(self, weights: PyTree, task: str, split: str, count: int, log: Path) -> list[Any]:
    """Returns `count` graded responses at temperature 1 to each prompt, and saves them in `log`."""
    config = changed(self.config, {"eval.samples": count})
    reward = resolve.reward_of(config)
    sets = datasets.read_sets(config, str(self.data / f"{task}_{split}.jsonl"), split, reward)
    evaluator = evaluator_of(config, sets, self._encode, reward, None)
    assert evaluator is not None
    shardings = jax.tree.map(lambda leaf: leaf.sharding, self._run.abstract_params)
    self._run.params["policy"] = jax.device_put(weights, shardings)
    evaluator.evaluate(self._run, log)
    return list(itertools.chain(*read_json(log)["samples"][split]))

  def accuracy(self, weights: PyTree, task: str, split: str, folder: Path) -> float:
    """Returns the share of right responses. `folder` takes the latest samples."""
    count = 2 if split == "test" else 1
    samples = self.sample(weights, task, split, count, folder / "samples.json")
    return sum(sample["reward"] for sample in samples) / len(samples)
