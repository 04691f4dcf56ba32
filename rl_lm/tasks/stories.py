"""Stories of five one-word sentences, from a grammar that knows their stages and their faults."""

import itertools
import random
from collections.abc import Iterator, Sequence

from rl_lm.data.splits import split_of
from rl_lm.tasks.problem import Problem

SETTINGS = ("Dawn.", "Noon.", "Dusk.", "Camp.", "Farm.", "Town.")
# Each disruption's two recognitions, two attempts at repair and two new equilibria.
_WORDS = {
  "Fire.": "Smoke. Heat. Hose. Foam. Ash. Cool.",
  "Leak.": "Drip. Wet. Plug. Tape. Dry. Tight.",
  "Flu.": "Cough. Ache. Rest. Pill. Well. Fit.",
  "Debt.": "Bill. Owe. Work. Save. Paid. Free.",
  "Feud.": "Glare. Snub. Talk. Gift. Peace. Hug.",
  "Fog.": "Grey. Lost. Map. Lamp. Path. Home.",
}
PLOTS = {
  trouble: list(zip(words.split()[::2], words.split()[1::2], strict=True))
  for trouble, words in _WORDS.items()
}
_STAGES = {
  **dict.fromkeys(SETTINGS, "E"),
  **dict.fromkeys(PLOTS, "D"),
  **{w: s for plot in PLOTS.values() for s, pair in zip("RAN", plot, strict=True) for w in pair},
}


def retellings(level: int, split: str, rng: random.Random) -> Iterator[Problem]:
  """Yields rows in TimeTravel's layout, with a sound ending. `level` counts the disruptions."""
  drawn = [
    (setting, initial, list(ending), counterfactual)
    for setting in SETTINGS
    for initial, counterfactual in itertools.permutations(list(PLOTS)[:level], 2)
    for ending in itertools.product(*PLOTS[initial])
  ]
  rng.shuffle(drawn)
  for premise, initial, ending, counterfactual in drawn:
    if split_of(prompt := " ".join([premise, initial, *ending, counterfactual])) == split:
      edited = [rng.choice(pair) for pair in PLOTS[counterfactual]]
      story = {"premise": premise, "initial": initial, "counterfactual": counterfactual}
      endings = {"original_ending": ending, "edited_ending": edited}
      yield Problem(prompt, " ".join(edited), story | endings)


def stages_of(story: Sequence[str]) -> str:
  """Returns a letter for each sentence, which is X for one that the grammar lacks."""
  return "".join(_STAGES.get(sentence, "X") for sentence in story)


def ratings_of(story: Sequence[str]) -> dict[str, int]:
  """Rates a setting, a disruption and an ending from 1 to 3.

  Logic loses a point for each sentence of another plot, and rationality one for each that does not
  follow the stage before its own. To be complete it must end in this plot's new equilibrium, and an
  attempt at repair earns 2.
  """
  plot, ending = PLOTS[story[1]], story[2:]
  foreign = sum(all(sentence not in pair for pair in plot) for sentence in ending)
  jumps = sum(a + b not in ("DR", "RA", "AN") for a, b in itertools.pairwise(stages_of(story[1:])))
  tried = any(sentence in plot[1] for sentence in ending)
  return {
    "logical": max(1, 3 - foreign),
    "rational": max(1, 3 - jumps),
    "complete": 3 if story[-1] in plot[2] else 1 + tried,
  }
