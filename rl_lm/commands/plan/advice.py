"""What to change when a plan does not fit."""

import math
from collections.abc import Iterator, Sequence

from ml_collections import ConfigDict

from rl_lm import mesh as meshes
from rl_lm.commands.models import prompt_limit
from rl_lm.commands.plan.measure import Measured
from rl_lm.programs import device_bytes
from rl_lm.training.run import Run

_CACHES = ("prefix cache", "response cache")


def advise(config: ConfigDict, run: Run, over: Sequence[Measured], limit: int) -> list[str]:
  """Returns changes for the programs that are over the limit, the least drastic first."""
  if not over:
    return []
  changes: list[str] = []
  if sampling := [one for one in over if _CACHES[0] in one.parts]:
    changes += _for_sampling(run, sampling, limit)
  if run.samples_apart and all("weights handed over" in one.parts for one in over):
    return [*changes, "Give the sampler more chips, along mesh.sampler.tensor or .fsdp."]
  if any(one.program.name.startswith(("gradient", "log-probs")) for one in over):
    changes += _for_passes(config, run)
  return [*changes, *_for_state(config, run, max(one.total for one in over) / limit)]


def _for_sampling(run: Run, over: Sequence[Measured], limit: int) -> Iterator[str]:
  def rows_that_fit(one: Measured) -> float:
    # The caches and the working memory both grow with the rows.
    fixed = one.held - device_bytes([one.parts[name] for name in _CACHES])
    return one.parts[_CACHES[1]][0].shape[1] * (limit - fixed) / (one.total - fixed)

  devices = meshes.device_count(run.sampler_mesh, meshes.ROWS)
  if (rows := int(min(map(rows_that_fit, over)) // devices * devices)) > 0:
    yield f"Lower rollout.max_rows to about {rows}. Only rounding changes."
  tensor, kv_heads = run.sampler_mesh.shape["tensor"], run.decoder.arch.kv_heads
  if kv_heads % tensor:
    yield f"Make the tensor axis divide the {kv_heads} key heads, or each chip caches them all."
  elif kv_heads % (2 * tensor) == 0 and run.sampler_mesh.size > tensor:
    key = "mesh.sampler.tensor" if run.samples_apart else "mesh.tensor"
    yield f"Raise {key} to {2 * tensor}, which halves the sampler's weights on each chip."


def _for_passes(config: ConfigDict, run: Run) -> Iterator[str]:
  if not config.model.remat:
    yield "Set model.remat=True, which keeps only each layer's input for the backward pass."
  episode = prompt_limit(config, run) + config.rollout.max_new_tokens
  if config.rl.microbatch_tokens > episode:
    yield f"Lower rl.microbatch_tokens, as far as {episode}: one episode is never split."
  if (
    run.mesh.size > (tensor := run.mesh.shape["tensor"])
    and run.decoder.arch.kv_heads % (2 * tensor) == 0
  ):
    yield f"Raise mesh.tensor to {2 * tensor}, which cuts activations and logits finer."
  if config.model.dtype == "float32":
    yield "Set model.dtype=bfloat16, which halves activations and caches."


def _for_state(config: ConfigDict, run: Run, ratio: float) -> Iterator[str]:
  data, fsdp = run.mesh.shape["data"], run.mesh.shape["fsdp"]
  if data > 1:
    yield f"Set mesh.data=1 and mesh.fsdp={data * fsdp}: the data axis repeats the whole state."
  more = 2 ** max(math.ceil(math.log2(ratio)), 1)
  yield f"Take at least {more} times the chips, along mesh.fsdp, or chips with more memory."
  if config.optimizer.name.startswith("iso_"):
    yield "Or change the method: adamw's state is about a third of ISO's."
  elif not config.model.lora.rank:
    yield "Or change the method: with model.lora.rank=16 there is hardly any state or gradient."
