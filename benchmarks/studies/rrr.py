"""RRR against supervised training and few-shot prompts, scored by a grammar and not by the judge.

  python -m benchmarks.studies.rrr FOLDER [validation]

The stories are those of `task:stories`. All arms start from one small model, pretrained on pages of
three stories by one author, who is careful or has one habitual fault. So sound examples in a prompt
can help it. RRR's judge is a classifier fitted to noisy labels, and its data has no references.
"""

import functools
import itertools
import json
import random
import statistics
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import rl_lm
from rl_lm import tasks
from rl_lm.checkpoints.files import read_json, write_bytes
from rl_lm.config import changed
from rl_lm.evaluation.studies import Figures, read_metric
from rl_lm.extras import library
from rl_lm.recipes.rrr.rows import PARTS, Retelling
from rl_lm.recipes.rrr.scripted import GrammarJudge
from rl_lm.recipes.rrr.stages import LABELS
from rl_lm.recipes.rrr.wording import CRITERIA
from rl_lm.tasks.stories import PLOTS, ratings_of, stages_of

Row = Mapping[str, Any]
SEEDS = {"validation": (0,), "test": (1, 2, 3)}
STEPS, PROMPTS, GROUP = 40, 4, 8
RATE = {"learning_rate": 1e-3, "decay": "cosine"}
TEMPLATE = "{premise} {initial} {original_ending} {counterfactual}> "
FAULTS = ("copies", "skips", "strays")
JUDGE_STORIES, LABEL_NOISE = 600, 0.1
_QUIET = {"optimizer.measure_spectrum_every": 0, "checkpoint.every": 0, "log.groups": 0}


def rows_of(split: str, count: int) -> list[Row]:
  return [example.fields for example in tasks.generate("stories", split, count)]


def ending_by(author: str, row: Row, rng: random.Random) -> list[str]:
  """Returns a sound ending, the original, one that lacks a stage, or one that leaves its plot."""
  if author == "copies":
    return row["original_ending"]
  ending, place = [rng.choice(pair) for pair in PLOTS[row["counterfactual"]]], rng.randrange(3)
  if author == "skips":
    del ending[place]
  elif author == "strays":
    other = rng.choice([trouble for trouble in PLOTS if trouble != row["counterfactual"]])
    ending[place] = rng.choice(PLOTS[other][place])
  return ending


def stories_of(rows: Iterable[Row], rng: random.Random) -> list[list[str]]:
  """For the judge. One in five has its ending shuffled, which no author does."""
  stories = []
  for row in rows:
    ending = ending_by(rng.choice(["careful", *FAULTS]), row, rng)
    ending = rng.sample(ending, len(ending)) if rng.random() < 0.2 else ending
    stories.append([row["premise"], row["counterfactual"], *ending])
  return stories


class FittedJudge(GrammarJudge):
  """Logistic regressions: from a sentence to its stage, and from pairs of them to each rating."""

  def __init__(self) -> None:
    library("sklearn", "studies")
    from sklearn import feature_extraction, linear_model, pipeline

    rng = random.Random("judge")

    def fitted(inputs: list[dict[str, int]], truth: Iterable[Any], choices: Sequence[Any]) -> Any:
      # The same input always gets the same wrong label, or the fit would vote the noise away.
      draws = (random.Random(str(features)) for features in inputs)
      noisy = [
        draw.choice(choices) if draw.random() < LABEL_NOISE else x
        for draw, x in zip(draws, truth, strict=True)
      ]
      parts = feature_extraction.DictVectorizer(), linear_model.LogisticRegression(C=10)
      return pipeline.make_pipeline(*parts).fit(inputs, noisy)

    stories = stories_of(rows_of("train", JUDGE_STORIES), rng)
    sentences = list(itertools.chain(*stories))
    stager = fitted([{s: 1} for s in sentences], stages_of(sentences), LABELS)
    known = sorted(set(sentences))
    self._stages = dict(zip(known, stager.predict([{s: 1} for s in known]), strict=True))
    self._raters = {
      name: fitted([*map(_pairs, stories)], (ratings_of(s)[name] for s in stories), (1, 2, 3))
      for name in CRITERIA
    }

  def labels(self, story: Sequence[str]) -> str:
    return "".join(self._stages.get(sentence, "X") for sentence in story)

  def ratings(self, story: Sequence[str]) -> dict[str, int]:
    return {name: int(rater.predict([_pairs(story)])[0]) for name, rater in self._raters.items()}


fitted_judge = functools.cache(FittedJudge)  # All trials share one.


def _pairs(story: Sequence[str]) -> dict[str, int]:
  with_disruption = {story[1] + sentence: 1 for sentence in story[2:]}
  places = {f"{place}{sentence}": 1 for place, sentence in enumerate(story[2:])}
  return with_disruption | places | {f"length {len(story)}": 1}


def _write(path: Path, rows: Iterable[Row]) -> str:
  write_bytes(path, "".join(json.dumps(row) + "\n" for row in rows).encode())
  return str(path)


def pretrain(folder: Path, seed: int) -> Figures:
  rng, rows, retell = (
    random.Random(seed),
    rows_of("train", 1000),
    Retelling(instruction="", template=TEMPLATE),
  )
  pages = []
  for _ in range(6000):
    author = rng.choice(["careful", *FAULTS])
    told = [
      retell(dict(r))["prompt"] + " ".join(ending_by(author, r, rng)) for r in rng.sample(rows, 3)
    ]
    opening, mark, rest = "\n\n".join(told).partition("> ")
    pages.append({"prompt": opening + mark, "answer": rest + "\n"})
  keys = {
    "model.name": "scratch",
    "data.train": _write(folder / "pages.jsonl", pages),
    "supervised": {"steps": 1600, "batch_size": 5},
    "supervised.optimizer": {"name": "muon", "learning_rate": 1e-2, "decay": "cosine"},
    "supervised.optimizer.warmup_steps": 20,
    "reward.name": "none",
    "rl.steps": 0,
  }
  rl_lm.train(changed(rl_lm.load_config("grpo"), keys | _QUIET), folder / "run")
  return {}


def write_data(split: str, folder: Path, seed: int) -> Figures:
  rng, rows = random.Random(seed), rows_of("train", 1000)
  prompts = [{name: row[name] for name in PARTS} for row in rows]
  _write(folder / "prompts.jsonl", prompts)
  for name, authors in (("sound", ["careful"]), ("mixed", ["careful"] * 7 + [*FAULTS])):
    endings = (ending_by(rng.choice(authors), row, rng) for row in rows)
    _write(
      folder / f"{name}.jsonl",
      (p | {"edited_ending": e} for p, e in zip(prompts, endings, strict=True)),
    )
  _write(folder / "held_out.jsonl", held_out := rows_of(split, 128))
  labelled = ({"story": story, "stages": stages_of(story)} for story in stories_of(held_out, rng))
  _write(folder / "labelled.jsonl", labelled)
  return {}


def few_shot(config: ConfigDict, data: Path, folder: Path, seed: int) -> Figures:
  """Each seed has its own two sound examples."""
  rows = [json.loads(line) for line in (data / "sound.jsonl").read_text().splitlines()]
  shots = _write(folder / "shots.jsonl", random.Random(seed).sample(rows, 3))
  keys = {"seed": seed, "retelling": {"shots": 2, "shots_from": shots}}
  rl_lm.train(changed(config, keys), folder / "run")
  return figures(folder / "run")


def arms(config: ConfigDict, data: Path) -> dict[str, Any]:
  def supervised(references: str) -> dict[str, Any]:
    return {
      "supervised": {"steps": STEPS, "batch_size": PROMPTS * GROUP},
      "supervised.data": str(data / f"{references}.jsonl"),
      "supervised.optimizer": RATE,
    }

  judged = {"rl.steps": STEPS, "rrr.labelled": str(data / "labelled.jsonl")}
  return {
    "zero_shot": {},
    "few_shot": functools.partial(few_shot, config, data),
    "sft": supervised("mixed"),
    "sft_sound": supervised("sound"),
    "rrr": judged,
    "rrr_min_lrc": judged | {"story_reward.measures": "min_lrc"},
    "rrr_both": judged | {"story_reward.measures": "narrativity,min_lrc"},
  }


def figures(run: Path) -> Figures:
  after, flat = read_json(run / "eval.json")["after"], read_metric(run, "flat_groups")
  names = ("narrativity", *CRITERIA, "min_lrc", "copied", "distinct_2", "rouge_l")
  checked = run / "evaluations/judge_agreement.json"
  return {
    **{name: after[name] for name in names},
    "flat groups": statistics.fmean(flat.values()) if flat else None,
    "stage kappa": read_json(checked)["stage_kappa"] if checked.exists() else None,
  }


def main(folder: Path, split: str = "test") -> None:
  # As trials, so that of several processes only one writes.
  needs: dict[str, Any] = {"base": pretrain, split: functools.partial(write_data, split)}
  made = rl_lm.sweep("rrr", folder / "inputs", needs, [0]).folders
  data = made[split][0]
  shared = {
    "model": {"name": str(made["base"][0] / "run/hf"), "lora.rank": 0},
    "data": {"train": str(data / "prompts.jsonl"), "eval": str(data / "held_out.jsonl")},
    "retelling": {"instruction": "", "template": TEMPLATE},
    "judge.factory": f"{__name__}:fitted_judge",
    "eval_judge.factory": "rl_lm.recipes.rrr.scripted:GrammarJudge",
    "eval": {"samples": 2, "figures": ("story_figures", "reference_overlap")},
    "rollout": {"prompts_per_step": PROMPTS, "group_size": GROUP, "max_new_tokens": 24},
    "rollout.stop_strings": ("\n",),
    "rl.steps": 0,
    "optimizer": RATE,
  }
  config = changed(rl_lm.load_config("rrr"), shared | _QUIET)
  print(rl_lm.sweep(config, folder / split, arms(config, data), SEEDS[split], figures).table())


if __name__ == "__main__":
  main(Path(sys.argv[1]), *sys.argv[2:])
