"""Makes the warm start's traces: gathers solutions, has their steps critiqued, and filters them."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from rl_lm import hosts
from rl_lm.config import options_of
from rl_lm.data.columns import ANSWER_FIELDS, get, is_scalar
from rl_lm.model.tokenizer import as_plain_text
from rl_lm.recipes.stc.markup import SEPARATOR, Markup, split_steps
from rl_lm.recipes.stc.sums import SumChecker
from rl_lm.recipes.stc.teacher import SECTION, Question, Teacher
from rl_lm.recipes.teachers import check_ready, teacher_in, unload
from rl_lm.rewards.judges import Failure
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.seeds import Stream
from rl_lm.sampling import SamplingParams
from rl_lm.training.job import Job
from rl_lm.types import Episode, Example

# A solution's `example`, `prompt`, `author` and `steps`; then whether it is `right`, the verdicts
# that are `known`, the teacher's `first_verdicts`, and the `trace`, which may have taken
# `hindsight`. `dropped` says why it is not used, or is None.
Record: TypeAlias = dict[str, Any]

FAILED = "failed"
_SOLUTION, _CRITIQUE = 1, 2


@dataclasses.dataclass(frozen=True)
class TraceWriter:
  """Its options are the recipe's. The teacher and the policy load only once they are needed."""

  job: Job
  attempts: int
  temperature: float
  justification_tokens: int
  hindsight: bool

  @functools.cached_property
  def teacher(self) -> Teacher:
    config, methods = self.job.config, ("generate", "probabilities")
    is_exact = options_of(config, SECTION).get("model") == "sum_checker"
    judge: Any = SumChecker() if is_exact else teacher_in(config, SECTION, *methods)
    hosts.on_each(lambda: check_ready(judge))
    return Teacher(judge, self.temperature, self.justification_tokens)

  def make_room(self) -> None:
    """Frees the memory of a local teacher, and of the policy, which training loads anew."""
    self.job.run.params.pop("policy", None)
    if "teacher" in vars(self):
      unload(self.teacher.judge)

  def __call__(self, examples: Sequence[Example], part: int) -> list[Record]:
    """Returns a record for every solution to these problems. `part` keeps the seeds apart."""
    seed = self.job.run.seed, Stream.CRITIQUES, part
    found = [*self._references(examples, seed), *self._attempts(examples, part)]
    seen = set()
    for example, record in found:
      if not record["dropped"]:
        solution = str(example.prompt), SEPARATOR.join(record["steps"])
        record["dropped"] = "repeated" if solution in seen else self._will_misfit(example, record)
        seen.add(solution)
    self._grade([pair for pair in found if not pair[1]["dropped"]])
    self._critique([pair for pair in found if not pair[1]["dropped"]], seed)
    return [record for _, record in found]

  @property
  def _limit(self) -> int:
    """Of a solution that is written here: it leaves half of the response to the critiques."""
    return max(self.job.config.rollout.max_new_tokens // 2, 1)

  def _references(
    self, examples: Sequence[Example], seed: tuple[int, ...]
  ) -> Iterator[tuple[Example, Record]]:
    """Yields each row's own worked solution, or else one by the teacher."""
    named = self.job.config.supervised.target_field
    worked = [bool(named) or "\n" in (example.answer or "").strip() for example in examples]
    bare = [place for place, has_one in enumerate(worked) if not has_one]
    problems = [self._problem(examples[place], self.job.encode.instruction) for place in bare]
    replies = iter(self.teacher.solve(problems, [(*seed, _SOLUTION, p) for p in bare], self._limit))
    for example, has_one in zip(examples, worked, strict=True):
      if has_one:
        yield self._record(example, "data", example.answer or "")
      elif isinstance(reply := next(replies), Failure):
        yield self._record(example, "teacher", "", dropped=FAILED, cause=reply.cause)
      else:
        yield self._record(example, "teacher", reply.text, reply.truncated)

  def _attempts(self, examples: Sequence[Example], part: int) -> Iterator[tuple[Example, Record]]:
    """Yields the starting policy's solutions, which have the mistakes that it must learn to see."""
    if not self.attempts:
      return
    run, stops = self.job.run, tuple(self.job.config.rollout.stop_strings)
    if "policy" not in run.params:
      run.params["policy"] = self.job.initial_params()
    sampling = SamplingParams(
      self._limit, self.temperature, stop_ids=run.tokenizer.stop_ids, stop_strings=stops
    )
    collect = GroupCollector(self.job.encode, sampling, self.attempts, None, stream=Stream.ATTEMPTS)
    for group in collect(examples, run.at_step(part)):
      yield from (self._record(e.example, "policy", e.text, e.truncated) for e in group)

  def _record(
    self, example: Example, author: str, text: str, truncated: bool = False, **more: str
  ) -> tuple[Example, Record]:
    steps = split_steps(self._markup.reasoning(text.encode(errors="replace").decode()))
    dropped = "too_long" if truncated else None if steps else "empty"
    record = {"example": example.id, "prompt": example.prompt, "author": author, "steps": steps}
    return example, {**record, "dropped": dropped, **more}

  def _grade(self, found: Sequence[tuple[Example, Record]]) -> None:
    job, groups = self.job, []
    for example, record in found:
      text, graded = SEPARATOR.join(record["steps"]), self._with_gold(example)
      tokens = job.encode.response(example, text)
      groups.append([Episode.given(graded, job.encode(example), tokens, text)])
    assert job.method.reward is not None
    scored = job.run.score(job.method.reward, groups, len(groups))
    for (_, record), (episode,) in zip(found, scored, strict=True):
      record["right"] = right = episode.score.is_correct(job.config.eval.correct_at)
      # A right answer vouches for the steps before it only in the user's own solution.
      earlier = True if right and record["author"] == "data" else None
      record["known"] = [*[earlier] * (len(record["steps"]) - 1), right]
      if episode.score.total is None:
        record.update(dropped=FAILED, cause=episode.score.error)

  def _critique(self, found: Sequence[tuple[Example, Record]], seed: tuple[int, ...]) -> None:
    """Asks about every step, and with hindsight again about those that it knows were misjudged."""
    questions = [
      Question(self._problem(example), record["steps"], place, (*seed, _CRITIQUE, number, place))
      for number, (example, record) in enumerate(found)
      for place in range(len(record["steps"]))
    ]
    known = [verdict for _, record in found for verdict in record["known"]]
    first = self.teacher.critique(questions)
    again = {
      index: question._replace(told=verdict)
      for index, (question, verdict, answer) in enumerate(zip(questions, known, first, strict=True))
      if self.hindsight and not isinstance(answer, Failure) and verdict not in (None, answer[1])
    }
    second = dict(zip(again, self.teacher.critique(list(again.values())), strict=True))
    remaining = iter(range(len(questions)))
    for example, record in found:
      own = [next(remaining) for _ in record["steps"]]
      verdicts = [None if isinstance(a := first[index], Failure) else a[1] for index in own]
      record.update(first_verdicts=verdicts, hindsight=not second.keys().isdisjoint(own))
      record.update(self._filtered(example, record, [second.get(i, first[i]) for i in own]))

  def _filtered(self, example: Example, record: Record, critiques: Sequence[Any]) -> Record:
    if failures := [critique for critique in critiques if isinstance(critique, Failure)]:
      return {"dropped": FAILED, "cause": failures[0].cause}
    trace, verdicts = self._markup.write(record["steps"], critiques), [v for _, v in critiques]
    if [step.verdict for step in self._markup.steps(trace)] != verdicts:
      return {"trace": trace, "dropped": "malformed"}
    if any(known not in (None, v) for known, v in zip(record["known"], verdicts, strict=True)):
      return {"trace": trace, "dropped": "misjudged"}
    return {"trace": trace, "dropped": self._misfit(example, trace)}

  def _will_misfit(self, example: Example, record: Record) -> str | None:
    """Spares the teacher a solution that has no room even for short critiques."""
    count = len(record["steps"])
    trace = self._markup.write(record["steps"], [("", 1)] * count)
    return self._misfit(example, trace, more=count * (self.justification_tokens // 4))

  def _misfit(self, example: Example, trace: str, more: int = 0) -> str | None:
    length = len(self.job.encode.response(example, trace)) + more
    return "too_long" if length > self.job.config.rollout.max_new_tokens else None

  def _with_gold(self, example: Example) -> Example:
    """With `supervised.target_field` its answer is a solution, and the gold is another column."""
    config = self.job.config
    if not config.supervised.target_field:
      return example
    fields = {name.lower(): value for name, value in example.fields.items()} | dict(example.fields)
    names = [config.data.answer_field] if config.data.answer_field else ANSWER_FIELDS
    gold = next(filter(is_scalar, (get(fields, name) for name in names)), example.answer)
    return dataclasses.replace(example, answer=str(gold))

  def _problem(self, example: Example, instruction: str = "") -> str:
    parts = self.job.encode.system_prompt, as_plain_text(example.prompt), instruction
    return SEPARATOR.join(filter(None, parts))

  @functools.cached_property
  def _markup(self) -> Markup:
    return Markup.of(self.job.config)
