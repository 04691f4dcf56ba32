"""Best-of-N with a trained judge: each later candidate challenges the best so far."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from absl import logging

from rl_lm.config import load_config, options_of
from rl_lm.errors import UserError
from rl_lm.judge_options import JudgeOptions
from rl_lm.model.card import ModelCard
from rl_lm.recipes.omni_rrm.record import Record
from rl_lm.recipes.omni_rrm.rows import RubricPair, question_of
from rl_lm.rewards.judges import Failure
from rl_lm.rewards.judges.local import LocalJudge
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.sampling import Request, SamplingParams
from rl_lm.types import Example, Group, Score


class Choice(NamedTuple):
  """The winner's place after each candidate, and how many matches had a verdict or had none."""

  leaders: list[int]
  decided: int = 0
  undecided: int = 0


class Incumbent:
  """A reward, and so a scorer for `best_of_n`: 1 for the candidate that is left, and else 0.

  Args:
    run: The workdir of the judge. It is asked as it was there, and decodes greedily.
    dtype: As for any judge.
    device: Likewise.
    cache: As `media.cache`.
  """

  is_relative = True
  needs_timeout = False

  def __init__(
    self, run: str = "", dtype: str = "float32", device: int = 0, cache: str = ""
  ) -> None:
    folder = Path(run).expanduser()
    if not (run and (folder / "config.json").is_file() and (folder / "hf").is_dir()):
      raise UserError(f"incumbent.run is {run!r}. Name the workdir of a finished omni_rrm run.")
    config, model = load_config(folder / "config.json"), str(folder / "hf")
    if config.data.row_function != "rubric_pair":
      raise UserError(f"incumbent.run: {run} did not train a judge. Name an omni_rrm run.")
    given = {"model": model, "dtype": dtype, "device": device, "cache": cache}
    options = JudgeOptions.checked("incumbent", given)
    self._judge, data = LocalJudge(options, "incumbent"), config.data
    self._pairs = RubricPair(**options_of(config, "rubric_pair"))
    tokenizer = ModelCard.load(model).tokenizer  # A judge's own has thinking turned off.
    wording = data.chat, data.system_prompt, data.instruction
    self._encode = PromptEncoder(tokenizer, *wording, encoders=self._judge.encoders)
    self._sampling = SamplingParams(config.rollout.max_new_tokens, 0.0, stop_ids=tokenizer.stop_ids)

  def __call__(self, episodes: Group) -> list[Score]:
    example = episodes[0].example
    (choice,) = self.choose([(example, [episode.text for episode in episodes])])
    if choice.undecided and not choice.decided:  # The first would win for no reason.
      return [Score(None, error="The judge wrote no readable record.")] * len(episodes)
    if choice.undecided:
      logging.warning("%s: %d matches had no readable record.", example.id, choice.undecided)
    return [Score(float(place == choice.leaders[-1])) for place in range(len(episodes))]

  def choose(self, pools: Sequence[tuple[Example, Sequence[str]]]) -> list[Choice]:
    """The challenger is B, and wins only by that verdict. An equal text is not judged."""
    choices = [Choice([0]) for _ in pools]
    for turn in range(1, max(len(texts) for _, texts in pools)):
      matches = {
        place: (example, texts[choice.leaders[-1]], texts[turn])
        for place, ((example, texts), choice) in enumerate(zip(pools, choices, strict=True))
        if turn < len(texts)
      }
      judged = {place: match for place, match in matches.items() if match[1] != match[2]}
      verdicts = dict(zip(judged, self.verdicts([*judged.values()]), strict=True))
      for place in matches:
        leaders, decided, undecided = choices[place]
        leader = turn if (verdict := verdicts.get(place)) == "B" else leaders[-1]
        failed = place in judged and not verdict
        choices[place] = Choice([*leaders, leader], decided + bool(verdict), undecided + failed)
    return choices

  def verdicts(self, matches: Sequence[tuple[Example, str, str]]) -> list[str | None]:
    """Returns A, B, equal, or None where the judge wrote no consistent record."""
    asked = (
      Example(e.id, self._pairs.prompt(question_of(e), a, b), media=e.media) for e, a, b in matches
    )
    requests, verdicts = [Request(self._encode(example), (0,)) for example in asked], []
    for done in self._judge.complete(requests, self._sampling) if requests else ():
      ids = [] if isinstance(done, Failure) else done.tokens.tolist()
      text = self._encode.tokenizer.decode([i for i in ids if i not in self._sampling.stop_ids])
      verdicts.append(record.verdict if (record := Record.parse(text)) else None)
    return verdicts
