"""Finds the seam that a config key names, and gives it its options.

A seam's options are its keyword arguments, and lie in the config's section of the same name.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from ml_collections import ConfigDict

from rl_lm.checkpoints.workdir import Workdir
from rl_lm.config import options_of
from rl_lm.errors import UserError, suggest
from rl_lm.programs import build_once
from rl_lm.rewards.weighted import OUTCOME_REWARDS
from rl_lm.user_code import resolve

# By config key and name, under `rl_lm.`. Each is imported only if a config names it.
BUILT_IN: Mapping[str, Mapping[str, str]] = {
  "recipe": {
    "rlvr": "recipes.rlvr:rlvr",
    "action_pruning": "recipes.action_pruning:ActionPruning",
    "clarity": "recipes.clarity:clarity",
    "dafny": "recipes.dafny:dafny",
    "finance": "recipes.finance:Finance",
    "gr2": "recipes.gr2.recipe:Gr2",
    "train_reward_model": "recipes.rlhf:train_reward_model",
    "rlhf": "recipes.rlhf:rlhf",
    "taosr_agrl": "recipes.taosr_agrl:taosr_agrl",
    "rlaif": "recipes.rlaif:rlaif",
    "openrm": "recipes.openrm:openrm",
    "omni_rrm": "recipes.omni_rrm:omni_rrm",
    "select_pairs": "recipes.openrm.selection:SelectPairs",
    "promed": "recipes.promed:ProMed",
    "rlsf": "recipes.rlsf:rlsf",
    "rrr": "recipes.rrr:rrr",
    "outer_prefix": "recipes.outer_prefix:outer_prefix",
    "stc": "recipes.stc:stc",
    "teach_variants": "recipes.heapa.scripted:teach_variants",
  },
  "model.new_tokens": {"semantic_ids": "recipes.gr2.semantic_ids:IdTokens"},
  "data.row_function": {
    "bare_prompt": "data.row_functions:bare_prompt",
    "labelled_steps": "recipes.stc.labelled:LabelledSteps",
    "judged_pair": "recipes.openrm.rows:JudgedPair",
    "rubric_pair": "recipes.omni_rrm.rows:RubricPair",
    "worked_sums": "recipes.stc.sums:worked_sums",
    "graded_rows": "recipes.taosr_agrl.rows:GradedRows",
    "dafny_programs": "recipes.dafny.curation:DafnyPrograms",
    "coding_task": "data.coding:coding_task",
    "ranked_lists": "recipes.gr2.lists:RankedLists",
    "retelling": "recipes.rrr.rows:Retelling",
    "multiple_choice": "data.row_functions:multiple_choice",
    "option_sets": "data.option_sets:OptionSets",
    "patient_cases": "recipes.promed.cases:PatientCases",
    "visit_rows": "recipes.sequential_rec.rows:VisitRows",
    "preference_pair": "data.pairs:preference_pair",
    "table": "data.tabular:Table",
    "timed_lines": "recipes.homura.rows:TimedLines",
  },
  "rollout.source": {
    "uniform": "rollout.sources:UniformSource",
    "heapa": "recipes.heapa.source:HeapSource",
  },
  "rollout.environment": {
    "search": "recipes.openrm.search:Search",
    "consultation": "recipes.promed.patient:Consultation",
    "simulated_user": "recipes.sequential_rec.environment:SimulatedUser",
    "tools": "rollout.tools:Tools",
  },
  "rollout.collector": {
    "resample_flat": "rollout.wrappers:resample_flat",
    "dynamic_sampling": "rollout.wrappers:dynamic_sampling",
    "difficulty_filter": "rollout.wrappers:difficulty_filter",
    "guided_replay": "recipes.taosr_agrl.replay:GuidedReplay",
    "anchors": "recipes.armor:Anchors",
    "outside_critiques": "recipes.stc.rewards:outside_critiques",
    "pairs": "rollout.pairs:pairs",
    "self_pairs": "recipes.rlsf.collectors:self_pairs",
    "self_reward": "recipes.rlsf.collectors:self_reward",
    "logged": "rollout.logged:logged",
    "ttrl": "recipes.evol_rl:Ttrl",
    "weigh_facts": "recipes.promed.weights:WeighFacts",
    "evol_rl": "recipes.evol_rl:EvolRl",
    "column_orders": "recipes.prpo:ColumnOrders",
  },
  "eval.collector": {
    "unseen_orders": "recipes.prpo:unseen_orders",
    "best_of_n": "rollout.best_of_n:best_of_n",
    "inference": "recipes.stc.inference:Inference",
    "semantic_prompts": "recipes.gr2.lists:semantic_prompts",
    "compare_pairs": "rollout.pairs:compare_pairs",
    "judge_checks": "recipes.omni_rrm.checks:judge_checks",
    "judge_stories": "recipes.rrr.evaluation:judge_stories",
    "cot_decoding": "recipes.rlsf.decoding:CotDecoding",
    "judge_consistency": "recipes.clarity.evaluation:judge_consistency",
    "outside_writer": "recipes.opqe.prompted:outside_writer",
    "value_guided": "recipes.ilql:value_guided",
  },
  "eval.figures": {
    "consistency_rates": "recipes.clarity.evaluation:consistency_rates",
    "specification_rates": "recipes.dafny.reward:SpecificationRates",
    "critique_f1": "recipes.stc.f1:CritiqueF1",
    "ranking_figures": "recipes.gr2.reward:RankingFigures",
    "story_figures": "recipes.rrr.evaluation:story_figures",
    "reference_overlap": "recipes.rrr.overlap:ReferenceOverlap",
    "length_and_meaning": "recipes.homura.figures:length_and_meaning",
    "reference_scores": "recipes.homura.figures:ReferenceScores",
    "judge_rates": "recipes.openrm.reward:judge_rates",
    "judge_figures": "recipes.omni_rrm.checks:judge_figures",
    "table_figures": "recipes.prpo.grading:TableFigures",
    "visit_figures": "recipes.sequential_rec.oracle:VisitFigures",
    "retrieval_figures": "recipes.opqe.reward:retrieval_figures",
    "rule_figures": "recipes.taosr_agrl.reward:RuleFigures",
    "calibration": "evaluation.calibration:Calibration",
  },
  "reward.name": {
    "none": "rewards.simple:none",
    "code": "rewards.code:CodeReward",
    "day_return": "recipes.finance.policy_agent:day_return",
    "specification": "recipes.dafny.reward:SpecificationReward",
    "reasoning_gym": "rewards.gym:GymReward",
    "choice_set": "recipes.clarity.rewards:ChoiceSet",
    "consistency": "recipes.clarity.rewards:Consistency",
    "structure": "recipes.clarity.rewards:structure",
    "retrieval": "recipes.opqe.reward:RetrievalReward",
    "homura": "recipes.homura.reward:HomuraReward",
    "verdict": "recipes.openrm.reward:VerdictReward",
    "knockout": "recipes.openrm.selection:Knockout",
    "rubric": "recipes.omni_rrm.reward:RubricReward",
    "incumbent": "recipes.omni_rrm.selection:Incumbent",
    "overlong": "rewards.simple:Overlong",
    "rank_gain": "recipes.gr2.reward:RankGain",
    "story_reward": "recipes.rrr.reward:StoryReward",
    "information_gain": "recipes.promed.reward:InformationGain",
    "clicks": "recipes.sequential_rec.reward:Clicks",
    "sum_answer": "recipes.stc.sums:sum_answer",
    "rule_reward": "recipes.taosr_agrl.reward:RuleReward",
    "random": "recipes.clip_entropy:RandomReward",
    "table_answer": "recipes.prpo.grading:TableAnswer",
    "judge": "rewards.judged:JudgeReward",
    "reward_model": "rewards.reward_model:RewardModel",
  },
  "advantage.name": {
    "grpo": "objectives.advantages:grpo_advantage",
    "clipped_grpo": "objectives.advantages:clipped_grpo",
    "dr_grpo": "objectives.advantages:dr_grpo_advantage",
    "rloo": "objectives.advantages:rloo_advantage",
    "prpo": "recipes.prpo:TwoLevelAdvantage",
    "gae": "objectives.token_advantages:Gae",
    "reinforce_pp": "objectives.token_advantages:ReinforcePlusPlus",
    "token_rewards": "objectives.token_advantages:TokenRewards",
    "token_baseline": "recipes.promed.reward:token_baseline",
    "turn_returns": "recipes.sequential_rec.reward:TurnReturns",
    "stc_advantage": "recipes.stc.advantage:StcAdvantage",
    "rejection": "objectives.rejection:rejection",
  },
  "objective.name": {
    "policy": "objectives.policy:policy_objective",
    "dpo": "objectives.preferences:dpo_objective",
    "ipo": "objectives.preferences:ipo_objective",
    "bradley_terry": "objectives.preferences:bradley_terry_objective",
    "ilql": "recipes.ilql:ilql_objective",
  },
  "objective.ratio": {
    "token": "objectives.ratios:token_ratio",
    "gspo": "objectives.ratios:gspo_ratio",
    "trajectory": "objectives.ratios:trajectory_ratio",
    "mixed_ratio": "recipes.armor:MixedRatio",
  },
  "objective.surrogate": {
    "clip": "objectives.surrogates:clipped_surrogate",
    "dual_clip": "objectives.surrogates:dual_clip_surrogate",
    "cispo": "objectives.surrogates:cispo_surrogate",
    "capped": "objectives.surrogates:capped_surrogate",
    "reinforce": "objectives.surrogates:reinforce_surrogate",
  },
  "objective.correction": {"truncated_importance": "objectives.corrections:truncated_importance"},
  "objective.critic": {"value_head": "objectives.critic:value_head"},
  "rl.annotators": {
    "critique_tokens": "recipes.stc.advantage:CritiqueTokens",
  },
  "rl.hooks": {
    "reset_reference": "recipes.armor:ResetReference",
    "target_entropy": "recipes.clip_entropy:TargetEntropy",
  },
}
_CONTEXT = ("config", "workdir", "reward_named")


def listed(text: str) -> list[str]:
  """Returns the names in a value that has commas between them."""
  return [name.strip() for name in text.split(",") if name.strip()]


def find(key: str, name: str) -> Callable[..., Any]:
  """Returns the built-in, or the user's function or class, that config key `key` names."""
  known = BUILT_IN.get(key, {})
  others = [*known, *(OUTCOME_REWARDS if key == "reward.name" else ())]
  return resolve(key, f"rl_lm.{known[name]}" if name in known else name, {}, others)


def pair_limit(config: ConfigDict, *, training: bool = True) -> int:
  """Returns the most tokens that a response of a pair may have, or 0 if no seam `reads_pairs`.

  Only training may load a user's code to ask it.
  """
  keys = ("recipe", "rollout.collector", "eval.collector")
  named = [(key, name) for key in keys for name in listed(config[key])]
  used = (find(key, name) for key, name in named if training or name in BUILT_IN[key])
  return config.rollout.max_new_tokens * any(getattr(x, "reads_pairs", False) for x in used)


def check_keep_media(config: ConfigDict) -> None:
  """Refuses a built-in that writes prompts of its own, and would leave the rows' media behind."""
  for key in ("recipe", "rollout.source"):
    if (name := config[key]) in BUILT_IN[key] and not hasattr(find(key, name), "keeps_media"):
      raise UserError(
        f"{key}={name} handles text alone. Use another, or unset data.image_field, "
        "data.video_field and data.audio_field."
      )


def maker(
  config: ConfigDict, key: str, name: str, workdir: Workdir | None = None, **offered: Any
) -> Any:
  """Returns what makes a seam from other things, as a wrapper does from a collector.

  If it has a keyword `config` or `workdir`, it is given the run's, and likewise what is `offered`.
  """
  found = find(key, name)
  wanted = _parameters(found)
  context = {k: v for k, v in dict(offered, config=config, workdir=workdir).items() if k in wanted}
  return functools.partial(built, key, found, **_options(config, name, found), **context)


def seam(config: ConfigDict, key: str, name: str, workdir: Workdir | None = None) -> Any:
  """Returns the seam itself, or None for an empty name.

  A class, or a function that takes only keywords, is called once to make it.
  """
  if not name:
    return None
  found = find(key, name)
  options, parameters = _options(config, name, found), _parameters(found)
  keywords = all(p.kind == p.KEYWORD_ONLY for p in parameters.values())
  if not inspect.isclass(found) and (not keywords or "completions" in parameters):
    return _with_options(found, options) if options else found
  if key.startswith("objective.") and name in BUILT_IN[key] and "config" not in parameters:
    return built(key, build_once, found, **options)  # Equal runs then share their programs.
  try:
    return maker(config, key, name, workdir)()
  except TypeError as error:
    raise UserError(
      f"{key}: {name} is created with its section's options alone, but: {error}"
    ) from error


def _with_options(found: Callable[..., Any], options: Mapping[str, Any]) -> Callable[..., Any]:
  """A bare partial would hide attributes such as `needs_reference` and `get_state`."""
  bound = functools.partial(found, **options)
  vars(bound).update({name: getattr(found, name) for name in dir(found) if name[0] != "_"})
  return bound


def built(key: str, build: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
  """The pure packages know nothing of configs, so their complaints get the key here."""
  try:
    return build(*arguments, **options)
  except UserError:
    raise
  except ValueError as error:
    raise UserError(f"{key}: {error}") from error


def _options(config: ConfigDict, name: str, found: Callable[..., Any]) -> dict[str, Any]:
  """Returns the section's values, once they are known to be keywords of the right kinds."""
  section, parameters = name.rpartition(":")[2], _parameters(found)
  options = options_of(config, section)
  known = {
    option: p.default
    for option, p in parameters.items()
    if option not in _CONTEXT and (p.kind == p.KEYWORD_ONLY or p.default != p.empty)
  }
  if inspect.isclass(found):  # A function's **kwargs are there for the columns, as in TRL.
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    known = dict.fromkeys(options if takes_any else options.keys() & parameters.keys()) | known
  for option, value in options.items():
    if option not in known:
      hint = suggest(option, known) if known else "It takes none."
      raise UserError(f"{section} has no option {option!r}. {hint}")
    kinds = {bool: (bool,), int: (int,), float: (int, float), str: (str,)}.get(type(known[option]))
    if kinds and type(value) not in kinds:
      raise UserError(
        f"{section}.{option} is {value!r}, but must be a value such as {known[option]!r}."
      )
  return options


def _parameters(found: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
  try:
    return inspect.signature(found).parameters
  except ValueError:  # Some that are written in C have no signature.
    return {}
