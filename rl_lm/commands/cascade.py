"""`--mode=cascade`, `rl_lm.cascade` and `rl_lm.ask`: cascades and votes over saved models."""

import dataclasses
import itertools
import json
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.checkpoints import bucket, files, sharing
from rl_lm.checkpoints.lock import locked
from rl_lm.commands import datasets
from rl_lm.commands.cascade_methods import METHODS, Answer, Asker, Trial
from rl_lm.commands.cascade_models import Models, open_models
from rl_lm.errors import UserError
from rl_lm.evaluation import plots
from rl_lm.evaluation.curves import Comparison, Curve
from rl_lm.evaluation.statistics import summarize
from rl_lm.types import Example, Messages

_FILES = ("cascade.json", "cascade.jsonl", "cascade.md", "cascade.png")


def cascade(
  config: ConfigDict | str | Path,
  workdir: str | Path,
  models: Models,
  budget: int | None = None,
  method: str | None = None,
) -> Comparison:
  """Measures accuracy against queries on `data.eval`, and writes `cascade.*` in the workdir.

  Args:
    config: Gives the data, the prompt's wording, the sampling and the checker, for every model.
    workdir: For the results. Earlier ones that differ move to `cascade-replaced-N/`.
    models: Workdirs, Hugging Face folders or hub ids, the most cautious first. A mapping gives
      them labels. A frontier's folder stands for the models of its first seed.
    budget: The most queries of a self-cascade, and the size of a vote. By default, 8.
    method: `cascade` asks the models in turn until one does not abstain, `self_cascade` asks each
      model again likewise, and `vote` takes each model's commonest response. By default, all.
  """
  asker = Asker(config, METHODS if method is None else [method], budget)
  config, root = asker.config, bucket.as_path(workdir)
  if not config.data.eval:
    raise UserError("There is nothing to measure on. Pass --config.data.eval=FILE.")
  sets = datasets.read_sets(config, config.data.eval, "test", asker.reward)
  for examples in sets.values():
    asker.reward.check_gold(examples)
  with locked(root):
    saved = open_models(config, models)
    for model in saved:
      sets = {name: model.fitting(name, examples) for name, examples in sets.items()}
    names = [name for name, examples in sets.items() for _ in examples]
    curves: dict[str, list[Curve]] = {name: [] for name in sets}
    lines: list[str] = []
    for trial in asker.trials(saved, list(itertools.chain(*sets.values()))):
      trial = asker.graded(trial)
      for name in sets:
        curves[name].append(_curve(config, trial, [own == name for own in names]))
      lines += _lines(asker, trial, names)
    comparison = Comparison(curves)
    record = {
      "models": {model.label: model.name for model in saved},
      "temperature": saved[0].sampling.temperature,
      "config": config.to_dict(),
      **dataclasses.asdict(comparison),
    }
    _write(root, comparison, record, lines)
  if hosts.is_first():
    print(f"{comparison.table()}\n\nThe picture is {root / 'cascade.png'}")
  return comparison


def ask(
  config: ConfigDict | str | Path,
  models: Models,
  prompts: str | Sequence[str | Messages] | None = None,
  budget: int | None = None,
  method: str | None = None,
) -> list[Answer]:
  """Returns an answer to each prompt, in order. It needs no gold answers, and writes nothing.

  Args:
    config: As for `cascade`.
    models: Likewise. A self-cascade or a vote takes one.
    prompts: Texts or chats. By default, those of `data.eval`.
    budget: As for `cascade`.
    method: By default `cascade`, or `self_cascade` if there is a budget.
  """
  asker = Asker(config, [method or ("cascade" if budget is None else "self_cascade")], budget)
  examples = _examples(asker.config, prompts)
  saved = open_models(asker.config, models)
  if len(saved) > 1 and asker.methods != ["cascade"]:
    raise UserError(f"{asker.methods[0]} takes its answers from one model. Name only that one.")
  for model in saved:
    if len(model.fitting("the input", examples)) < len(examples):
      raise UserError(
        f"A prompt is too long for {model.name}. Shorten it, or raise rollout.max_prompt_tokens."
      )
  (trial,) = asker.trials(saved, examples)
  return [asker.answer(trial, decision) for decision in trial.decisions[max(trial.decisions)]]


def print_answers(
  config: ConfigDict, models: Models, prompts: Sequence[str] = (), **options: Any
) -> None:
  """Prints a JSON line for each of `prompts`, or else for each prompt of `data.eval`."""
  answers = ask(config, models, prompts or None, **options)
  readable = (sys.stdout.encoding or "").lower() == "utf-8"
  for answer in answers if hosts.is_first() else ():
    print(json.dumps(answer._asdict(), ensure_ascii=not readable))


def _examples(config: ConfigDict, prompts: str | Sequence[str | Messages] | None) -> list[Example]:
  if prompts is None:
    if not config.data.eval:
      raise UserError("There is nothing to answer. Pass --prompt=TEXT or --config.data.eval=FILE.")
    sets = datasets.read_sets(config, config.data.eval, "test", None)
    return list(itertools.chain(*sets.values()))
  examples = []
  for number, prompt in enumerate([prompts] if isinstance(prompts, str) else prompts, 1):
    if not isinstance(prompt, str | Sequence) or not prompt:
      raise UserError(f"Prompt {number} is {prompt!r:.80}. Give text, or a list of messages.")
    examples.append(Example(f"prompt {number}", prompt))
  return examples


def _curve(config: ConfigDict, trial: Trial, in_set: Sequence[bool]) -> Curve:
  points = {}
  for budget, decisions in trial.decisions.items():
    episodes, queries = zip(*itertools.compress(decisions, in_set), strict=True)
    summary = summarize(
      [[episode] for episode in episodes],
      error_penalty=config.reward.error_penalty,
      level_field=config.eval.level_field,
    )
    points[budget] = {"queries": statistics.fmean(queries), **summary}
  return Curve(trial.method, trial.models, points)


def _lines(asker: Asker, trial: Trial, sets: Sequence[str]) -> Iterator[str]:
  """Yields each example's answer at the full budget."""
  for name, decision in zip(sets, trial.decisions[max(trial.decisions)], strict=True):
    episode, answer = decision.episode, asker.answer(trial, decision)._asdict()
    line = {"method": trial.method, "set": name, "example": episode.example.id}
    yield json.dumps({**line, **answer, "outcome": episode.score.outcome}) + "\n"


def _write(root: Path, comparison: Comparison, record: Any, lines: Sequence[str]) -> None:
  contents = files.as_json(record), "".join(lines).encode()
  _keep_earlier(root, contents)
  files.write_bytes(root / "cascade.md", f"{comparison.table()}\n".encode())
  plots.save(comparison.plot(), root / "cascade.png")
  for name, content in zip(_FILES, contents, strict=False):
    files.write_bytes(root / name, content)


@sharing.by_first
def _keep_earlier(root: Path, contents: Sequence[bytes]) -> None:
  earlier = {name: (root / name).read_bytes() for name in _FILES if (root / name).exists()}
  if earlier and [earlier.get(name) for name in _FILES[: len(contents)]] != list(contents):
    folder = files.unused(root, "cascade-replaced-{}")
    for name, content in earlier.items():
      files.write_bytes(folder / name, content)
