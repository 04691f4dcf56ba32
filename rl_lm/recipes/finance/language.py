"""The language model's one-token answers: its lessons, its chances, and the tone of a text."""

import copy
import dataclasses
from collections.abc import Sequence

import numpy as np

from rl_lm.checkpoints import files
from rl_lm.checkpoints.export import fingerprint
from rl_lm.errors import UserError
from rl_lm.recipes.finance.market import Text
from rl_lm.recipes.finance.options import FinanceOptions
from rl_lm.recipes.finance.synthetic import labelled_phrases
from rl_lm.recipes.rlvr import warm_start
from rl_lm.rewards.judges.quoting import without_template_tokens
from rl_lm.rollout.seeds import Stream
from rl_lm.training.job import Job
from rl_lm.training.run import Run
from rl_lm.types import Episode, Example

_LABELS = ("bad", "good")
BINS = "-0+"
_PHRASES = 2048


def first_tokens(run: Run, words: Sequence[str]) -> list[int]:
  """An answer is one token: the first of its word."""
  tokens = [run.tokenizer.encode(word)[0] for word in words]
  if len(set(tokens)) < len(words):
    raise UserError(
      f"This model's tokenizer starts two of {', '.join(words)} with the same token, so one token "
      "cannot tell them apart. Change finance.tone_words or finance.action_words."
    )
  return tokens


def chances(run: Run, contexts: Sequence[tuple[int, ...]], tokens: Sequence[int]) -> np.ndarray:
  """Returns the probability of each token after each context, given that it is one of them."""
  example = Example("a prompt", "")
  episodes = [Episode.given(example, context, [t]) for context in contexts for t in tokens]
  logprobs = np.array(run.logprobs(episodes), float).reshape(len(contexts), len(tokens))
  weights = np.exp(logprobs - logprobs.max(axis=1, keepdims=True))
  return weights / weights.sum(axis=1, keepdims=True)


def prompt_limit(job: Job) -> int:
  """Returns the most tokens that a prompt may have."""
  return min(job.config.rollout.max_prompt_tokens, job.run.decoder.arch.context_length - 1)


def tone_prompt(options: FinanceOptions, text: str) -> str:
  """Asks whether one text is good or bad."""
  return options.tone_prompt.format(text=without_template_tokens(text))


def policy_prompt(options: FinanceOptions, texts: Sequence[str], bins: str, held: int) -> str:
  """Asks for a position."""
  news, position = without_template_tokens("\n".join(texts)), options.action_words[held + 1]
  return options.policy_prompt.format(texts=news, returns=bins, position=position)


def lessons(job: Job, options: FinanceOptions) -> list[Example]:
  """Returns phrases with their tones, and for every third an order to choose a position.

  An order's answer is a random action, so RL is left to find which pays. A model from scratch would
  then learn to ignore an order's news, unless a `tone_share` of them is answered with the tone.
  """
  seed = job.config.seed
  phrases = [
    Example(text, text, _LABELS[tone > 0]) for text, tone in labelled_phrases(_PHRASES, seed)
  ]
  random, found = np.random.default_rng((seed, Stream.ACTION_LESSONS)), []
  for place, phrase in enumerate(job.demonstrations or phrases):
    if not isinstance(phrase.prompt, str) or (label := str(phrase.answer).lower()) not in _LABELS:
      raise UserError(f"{phrase.id}: a row of supervised.data must be a text, with good or bad.")
    answer = options.tone_words[_LABELS.index(label)]
    found.append(Example(phrase.id, tone_prompt(options, phrase.prompt), answer))
    if place % 3 == 0:
      bins = "".join(BINS[n] for n in random.integers(len(BINS), size=options.lags))
      prompt = policy_prompt(options, [phrase.prompt], bins, int(random.integers(-1, 2)))
      action = options.action_words[random.integers(len(options.action_words))]
      shown = answer if random.random() < options.tone_share else action
      found.append(Example(phrase.id, prompt, shown))
  return found


def starting_model(job: Job, options: FinanceOptions) -> Run:
  """Runs the warm start, and returns a view of the run that keeps those weights, frozen."""

  def demonstrate(lesson: Example) -> Episode:
    return Episode.given(lesson, job.encode(lesson), first_tokens(job.run, [str(lesson.answer)]))

  shown = job.fitting("the lessons", lessons(job, options)) if job.config.supervised.steps else []
  warm_start(dataclasses.replace(job, demonstrations=shown, demonstrate=demonstrate))
  job.run.optimizer_states.clear()
  frozen = copy.copy(job.run)
  frozen.params = {"policy": job.run.params.pop("policy")}
  return frozen


class ToneReader:
  """The frozen model's u = P(good) - P(bad), of each text alone.

  A text is read once and its tone kept in the workdir. Its last digits depend on the batch that it
  was read in, and a rerun or a resume must see the same ones.
  """

  def __init__(self, job: Job, frozen: Run, options: FinanceOptions) -> None:
    self._job, self._frozen, self._options = job, frozen, options
    self.version = fingerprint(frozen.params["policy"])
    self._path = job.workdir.path / "tones.json"
    saved = files.read_json(self._path) if files.exists(self._path) else {}
    # Settings may change until an agent has a checkpoint, and the tones with them.
    self._tones: dict[str, float] = saved if _has_agents(job) else {}

  def __call__(self, texts: Sequence[Text]) -> list[float]:
    if new := list(dict.fromkeys(text.text for text in texts if text.text not in self._tones)):
      contexts = [tone_context(self._job, self._options, text) for text in new]
      tokens = first_tokens(self._frozen, self._options.tone_words)
      bad, good = chances(self._frozen, contexts, tokens).T
      self._tones.update(zip(new, (good - bad).tolist(), strict=True))
    return [self._tones[text.text] for text in texts]

  def save(self) -> None:
    """Keeps the tones so far for a resume."""
    files.write_json(self._path, self._tones)


def tone_context(job: Job, options: FinanceOptions, text: str) -> tuple[int, ...]:
  """Returns the token ids of `tone_prompt`."""
  return job.encode(Example("a text", tone_prompt(options, text)))


def check_texts_fit(job: Job, options: FinanceOptions, texts: Sequence[Text]) -> None:
  """Refuses a text that the reader would have to cut."""
  for text, source in {text.text: text.source for text in texts}.items():
    if (length := len(tone_context(job, options, text))) > prompt_limit(job):
      raise UserError(
        f"{source}: its prompt has {length} tokens, and the limit is {prompt_limit(job)}. Shorten "
        "the text, or raise rollout.max_prompt_tokens."
      )


def _has_agents(job: Job) -> bool:
  return any(saved.path.parent.name != "supervised" for saved in job.workdir.store.all())
