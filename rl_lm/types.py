"""The nouns that every part of rl_lm shares.

Host side: an `Example` is answered by `Episode`s, each with a `Score`, in a `Group`.
Device side: episodes are packed into a `Batch`, on which the model yields `TokenStats`.
"""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

Array: TypeAlias = jax.Array | np.ndarray
PyTree: TypeAlias = Any
Messages: TypeAlias = Sequence[Mapping[str, Any]]

NO_ID = -1


@dataclasses.dataclass(frozen=True)
class Medium:
  """An image, a video or a sound.

  Attributes:
    kind: `image`, `video` or `audio`.
    name: Its file, or the row that holds it.
    digest: Of its kind and content, in hexadecimal.
    content: Its bytes, if it has no file.
  """

  kind: str
  name: str
  digest: str
  content: bytes = dataclasses.field(default=b"", repr=False, compare=False)

  @property
  def sense(self) -> str:
    """Which encoder reads it. A video is read as images."""
    return "audio" if self.kind == "audio" else "image"


class MediaToken(int):
  """Stands in a prompt for vector number `place` of a medium. Equal content gives equal ids."""

  medium: Medium
  place: int

  def __new__(cls, medium: Medium, place: int) -> "MediaToken":
    token = super().__new__(cls, NO_ID - 1 - int(medium.digest[:15], 16) - place)
    token.medium, token.place = medium, place
    return token

  def __getnewargs__(self) -> Any:
    return self.medium, self.place


@dataclasses.dataclass(frozen=True)
class Example:
  """One row of a data set.

  Attributes:
    id: Where the row came from, such as `train.jsonl:17`.
    prompt: Text, or chat messages.
    answer: The gold answer as text, if the data has one.
    fields: The row's columns as they were read.
    media: What goes with the prompt besides text.
    prefix: Text that the response is made to begin with. It is graded, but not trained on.
  """

  id: str
  prompt: str | Messages
  answer: str | None = None
  fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
  media: Sequence[Medium] = ()
  prefix: str = ""


class Outcome(enum.StrEnum):
  """How a response was graded."""

  CORRECT = "correct"
  ABSTAIN = "abstain"
  WRONG = "wrong"
  MALFORMED = "malformed"


@dataclasses.dataclass(frozen=True)
class Score:
  """An episode's reward.

  Attributes:
    total: The reward, or None if it could not be computed. Such an episode is never trained on.
    parts: Named components, for the logs.
    outcome: The grade, from rewards that know right from wrong.
    per_token: Rewards for single response tokens, shape [T].
    error: Why `total` is None.
    unshaped: The total without terms such as a length penalty, if it has any.
  """

  total: float | None
  parts: Mapping[str, float] = dataclasses.field(default_factory=dict)
  outcome: Outcome | None = None
  per_token: np.ndarray | None = None
  error: str | None = None
  unshaped: float | None = None

  @property
  def merit(self) -> float | None:
    """What decides between right and wrong where there is no `outcome`."""
    return self.total if self.unshaped is None else self.unshaped

  def is_correct(self, correct_at: float) -> bool:
    """Goes by the grade, or else by whether `merit` reaches `correct_at`. A failure never is."""
    if self.total is None or self.merit is None:
      return False
    return self.outcome == Outcome.CORRECT if self.outcome else self.merit >= correct_at


@dataclasses.dataclass(frozen=True)
class Episode:
  """One response of T tokens. Its ids are the sampled ones, never decoded and encoded again.

  Attributes:
    example: What was asked.
    context: The token ids that the response is trained under, with any `MediaToken`s.
    tokens: Response ids with the stop token, shape [T].
    chosen: True where the policy chose the token, False for observations, shape [T].
    turns: The turn of each token, from 0, shape [T].
    text: The last turn as text, without the stop token. Rewards read this.
    truncated: Whether the token limit ended it, rather than a stop id or string.
    version: How many RL steps the sampling policy had taken.
    off_policy: Whether something other than the policy wrote it on purpose.
    score: Its reward, once scored.
    columns: Per-token values, each of shape [T, ...]. The sampler writes `sampler_logprob`,
      `sampler_entropy` and, on request, `sampler_hidden`; annotators add more.
    metrics: Numbers from its collector. Each is logged as its mean over the episodes that have it.
    seed: That of its request to the sampler, which no other response of the run shares.
    set_aside: Whether its group is logged and shown to the prompt source, but not trained on.
    spent: How many of the context's last tokens are a prefix, which counts against the limit.
    messages: With an environment, the policy's turns and the replies to them.
  """

  example: Example
  context: tuple[int, ...]
  tokens: np.ndarray
  chosen: np.ndarray
  turns: np.ndarray
  text: str = ""
  truncated: bool = False
  version: int = 0
  off_policy: bool = False
  score: Score = Score(None, error="not scored")
  columns: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
  metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)
  seed: tuple[int, ...] = ()
  set_aside: bool = False
  spent: int = 0
  messages: Messages = ()

  @classmethod
  def given(
    cls, example: Example, context: tuple[int, ...], tokens: Sequence[int], text: str = ""
  ) -> "Episode":
    """Returns one turn that was not sampled, with every token to be trained on or scored."""
    ids = np.array(tokens, np.int32)
    chosen, turns = np.ones_like(ids, bool), np.zeros_like(ids)
    return cls(example, context, ids, chosen, turns, text, off_policy=True)

  def with_columns(self, **columns: np.ndarray) -> "Episode":
    """Returns a copy that also has these per-token columns."""
    return dataclasses.replace(self, columns={**self.columns, **columns})

  def with_metrics(self, metrics: Mapping[str, float]) -> "Episode":
    """Returns a copy that also has these metrics."""
    return dataclasses.replace(self, metrics={**self.metrics, **metrics})


# The episodes that share a baseline. They need not share a prompt.
Group: TypeAlias = Sequence[Episode]

# Scores a whole group: one `Score` for each episode, in order.
Reward: TypeAlias = Callable[[Group], Sequence[Score]]

# The whole batch's groups to advantages: for each group, for each episode, shape [T]. In place
# of an array, an episode may get columns by name, of which one is `advantage`.
Advantage: TypeAlias = Callable[[Sequence[Group]], Sequence[Sequence[Any]]]


class Layout(NamedTuple):
  """Says what each token of packed rows may attend to. Every field has shape [R, L].

  A token sees the tokens of its prefix and of its own episode, up to its own position.

  Attributes:
    episode: Its episode, in [0, R * L) and unique over the rows; NO_ID on prefixes and padding.
    prefix: The shared prefix that it belongs to or continues; NO_ID on padding.
    position: Its position in prefix + response.
  """

  episode: Array
  prefix: Array
  position: Array


class Batch(NamedTuple):
  """Episodes packed into R rows of L tokens. Every field has shape [R, L, ...].

  The place of each response token holds the token before it as input, so all fields line up.

  Attributes:
    inputs: Token ids that the model reads; NO_ID where it reads a vector of `media`.
    targets: Token ids that it is scored on; 0 outside responses.
    layout: Which episode and prefix each token belongs to.
    mask: True where the policy chose the target.
    weight: The token's share of the loss. The reduction's denominator, counted over the whole
      minibatch, is already in it, so microbatches and devices simply add up.
    advantage: Per-token advantages.
    columns: The episodes' columns, such as `sampler_logprob`, `old_logprob` or
      `reference_logprob`, and `off_policy`, which is true in such episodes.
    media: For each sense that the model has, its encoder's vectors, and 0 elsewhere.
  """

  inputs: Array
  targets: Array
  layout: Layout
  mask: Array
  weight: Array
  advantage: Array
  columns: Mapping[str, Array]
  media: Mapping[str, Array] = {}


class TokenStats(NamedTuple):
  """What the current policy says at each token of a `Batch`, in float32, shape [R, L].

  Attributes:
    logprob: Log-probability of the target, at the sampling temperature.
    entropy: Entropy over the whole vocabulary.
    sampler_kl: Exact KL(sampler || current), if the objective asked for it. Has no gradient.
    sampler_tv: Exact total variation between the two, likewise.
    heads: The outputs of the objective's `Heads` by name, if it has any.
  """

  logprob: jax.Array
  entropy: jax.Array
  sampler_kl: jax.Array | None = None
  sampler_tv: jax.Array | None = None
  heads: Mapping[str, jax.Array] | None = None


class Tally(NamedTuple):
  """A metric as a sum and a count, so that it adds up over microbatches and devices."""

  total: jax.Array | float
  samples: jax.Array | float


# (stats, batch, coefficients) -> (this batch's share of the loss, metrics). Runs under `jit`.
# A metric is a `Tally`, or a value for each token, or its mean over this batch's trained tokens.
Loss: TypeAlias = Callable[
  [TokenStats, Batch, Mapping[str, jax.Array]], tuple[jax.Array, Mapping[str, Any]]
]


@dataclasses.dataclass(frozen=True, eq=False)
class Heads:
  """Weights of an objective's own, which read the model's final hidden states.

  A run keeps them as the model `heads`. ISO and LoRA leave them alone, and exports leave them out.

  Attributes:
    init: (key, width, vocabulary size) -> the weights.
    apply: (weights, hidden states [R, L, width], batch) -> outputs by name, shape [R, L]. A
      token's place has the state before that token.
    optimizer: Their optax transformation.
    needs_old: Whether each output from before the batch's updates becomes a column `old_NAME`.
  """

  init: Callable[[jax.Array, int, int], PyTree]
  apply: Callable[[PyTree, jax.Array, Batch], Mapping[str, jax.Array]]
  optimizer: Any
  needs_old: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
  """A loss, and what the loop must prepare for it.

  Attributes:
    loss: The function to minimise.
    coefficients: Starting values of its traced scalars. Hooks may change them between steps.
    reduction: Name of the rule that fills `Batch.weight`.
    needs_old: Whether it reads `old_logprob`. With one update per batch no pass is made for it,
      as it is the current log-prob without its gradient.
    needs_reference: Whether it reads `reference_logprob`.
    needs_sampler_distribution: Whether it reads `sampler_kl` or `sampler_tv`.
    needs_zero_advantages: Whether an episode whose advantages are all 0 has any gradient.
    corrects_sampler: Whether it weighs tokens by old over sampler. Then `old_logprob` is the
      learner's own even on stale batches.
    heads: What computes `TokenStats.heads`.
    together: How many consecutive episodes lie side by side in one row, as a pair's 2 must.
  """

  loss: Loss
  coefficients: Mapping[str, float] = dataclasses.field(default_factory=dict)
  reduction: str = "token_mean"
  needs_old: bool = True
  needs_reference: bool = False
  needs_sampler_distribution: bool = False
  needs_zero_advantages: bool = True
  corrects_sampler: bool = False
  heads: Heads | None = None
  together: int = 1


def needs_reference(*seams: object) -> bool:
  """Whether any of them says, by an attribute of this name, that it reads the reference model."""
  return any(getattr(seam, "needs_reference", False) for seam in seams)
