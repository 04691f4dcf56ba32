"""Every config key, with its default and the values that it may take."""

import math
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict, config_dict

# The keys that name seams.
SEAM_KEYS = (
  *("recipe", "reward.name", "advantage.name", "rl.annotators", "rl.hooks", "eval.collector"),
  *(f"rollout.{key}" for key in ("source", "environment", "collector", "generator")),
  *(f"objective.{key}" for key in ("name", "ratio", "surrogate", "correction", "critic")),
  *("best_of_n.scorer", "data.row_function", "eval.figures", "model.new_tokens"),
)


def default_config() -> ConfigDict:
  """Returns plain GRPO, with no model or data. docs/configuration.md describes each key."""
  return ConfigDict(
    {
      "seed": 0,
      "recipe": "rlvr",
      "model": {
        "name": "",
        "dtype": "float32",
        "remat": False,
        "new_tokens": "",
        "scratch": {"layers": 2, "width": 64, "heads": 4},
        "lora": {"rank": 0, "alpha": 16.0, "targets": ()},
      },
      "data": {
        "train": "",
        "eval": "",
        "validation": "",
        "columns": "",
        "prompt_field": "",
        "answer_field": "",
        "image_field": "",
        "video_field": "",
        "audio_field": "",
        "row_function": "",
        "filter": "",
        "chat": True,
        "system_prompt": "",
        "instruction": "",
        "task": {"levels": (), "train_examples": 20_000, "eval_examples": 256},
      },
      "media": {
        "image_encoder": "",
        "audio_encoder": "",
        "tile_size": 0,
        "longest_edge": 0,
        "frames": 0,
        "cache": "",
      },
      "rollout": {
        "prompts_per_step": 8,
        "group_size": 8,
        "max_prompt_tokens": 512,
        "max_new_tokens": 256,
        "temperature": 1.0,
        "dtype": "",
        "stop_strings": (),
        "ignore_eos": False,
        "max_rows": 64,
        "max_staleness": 0,
        "source": "uniform",
        "environment": "",
        "max_turns": 0,
        "max_observation_tokens": 0,
        "reply_wait_tokens": 64,
        "collector": "",
        "generator": "",
      },
      "reward": {
        "name": "math",
        "error_penalty": 1.0,
        "answer_format": "free",
        "checker": "math",
        "timeout": 120.0,
        "patience": 3,
        "allow_none": False,
      },
      "advantage": {"name": "grpo"},
      "objective": {
        "name": "policy",
        "ratio": "token",
        "surrogate": "clip",
        "correction": "",
        "critic": "",
        "clip_low": 0.2,
        "clip_high": 0.2,
        "ratio_to": "old",
        "reduction": "token_mean",
        "kl_coefficient": 0.0,
        "kl_estimator": "weighted_k3",
        "entropy_coefficient": 0.0,
      },
      "trust_region": {
        "criterion": "",
        "max_threshold": config_dict.placeholder(float),
        "mean_threshold": config_dict.placeholder(float),
      },
      "optimizer": {**_optimizer("adamw", 1e-6), "measure_spectrum_every": 100},
      "rl": {
        "steps": 100,
        "minibatches": 1,
        "epochs": 1,
        "microbatch_tokens": 1024,
        "annotators": (),
        "hooks": (),
      },
      "supervised": {
        "steps": 0,
        "batch_size": 8,
        "data": "",
        "target_field": "",
        "abstain_rates": (),
        "optimizer": _optimizer("adamw", 1e-5),
      },
      "eval": {
        "every": 0,
        "max_examples": 0,
        "samples": 1,
        "pass_at": (),
        "temperature": config_dict.placeholder(float),
        "top_k": 0,
        "top_p": 1.0,
        "level_field": "level",
        "correct_at": 1.0,
        "ban_abstention": False,
        "state_penalty": False,
        "collector": "",
        "figures": (),
      },
      "log": {"groups": 2, "profile_step": 0, "wandb_project": ""},
      "checkpoint": {"every": 50, "keep": 2},
      "export": {"dtype": "float32"},
      "mesh": {
        "data": -1,
        "fsdp": 1,
        "tensor": 1,
        "sampler": {"devices": 0, "fsdp": 1, "tensor": 1},
        "topology": "",
      },
    }
  )


def _optimizer(name: str, learning_rate: float) -> dict[str, Any]:
  return {
    "name": name,
    "learning_rate": learning_rate,
    "warmup_steps": 0,
    "decay": "constant",
    "final_fraction": 0.0,
    "b1": 0.9,
    "b2": 0.999,
    "weight_decay": 0.0,
    "max_grad_norm": 1.0,
  }


# What a value must be, and the keys or key endings that this holds for.
RULES: list[tuple[str, Callable[[Any], bool], str]] = [
  (
    "at least 1",
    lambda x: x >= 1,
    "layers width heads train_examples eval_examples prompts_per_step group_size max_rows "
    "max_prompt_tokens max_new_tokens minibatches epochs microbatch_tokens batch_size samples keep",
  ),
  (
    "a finite number, 0 or more",
    lambda x: x is None or 0 <= x < math.inf,
    "steps every warmup_steps learning_rate weight_decay max_grad_norm error_penalty top_k "
    "kl_coefficient max_examples eval.temperature groups profile_step measure_spectrum_every "
    "timeout patience max_staleness rank devices max_turns max_observation_tokens "
    "reply_wait_tokens tile_size longest_edge frames",
  ),
  ("from 0 to 2**32 - 1", lambda x: 0 <= x < 2**32, "seed"),
  ("a finite number", math.isfinite, "correct_at entropy_coefficient"),
  ("above 0 in training", lambda x: 0 < x < math.inf, "rollout.temperature"),
  ("above 0 and at most 1", lambda x: 0 < x <= 1, "top_p"),
  ("at least 0 and below 1", lambda x: 0 <= x < 1, "b1 b2"),
  ("from 0 to 1", lambda x: 0 <= x <= 1, "final_fraction"),
  ("a tuple of rates from 0 to 1", lambda xs: all(0 <= x <= 1 for x in xs), "abstain_rates"),
  (
    "a tuple of whole numbers from 1",
    lambda xs: all(isinstance(x, int) and x >= 1 for x in xs),
    "pass_at levels",
  ),
  (
    "a tuple of non-empty strings",
    lambda xs: all(isinstance(x, str) and x for x in xs),
    "stop_strings hooks annotators targets figures",
  ),
  ("float32 or bfloat16", lambda x: x in ("float32", "bfloat16"), "model.dtype export.dtype"),
  ("float32, bfloat16 or empty", lambda x: x in ("float32", "bfloat16", ""), "rollout.dtype"),
  ("a finite number above 0", lambda x: 0 < x < math.inf, "alpha"),
]
