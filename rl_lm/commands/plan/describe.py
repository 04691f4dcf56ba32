"""The programs that a config's run would compile, each at its largest, and what lies beside it."""

import copy
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from rl_lm import mesh as meshes
from rl_lm.commands import models, names, resolve
from rl_lm.data.packing import pack
from rl_lm.model import lora
from rl_lm.model.architecture import Architecture
from rl_lm.model.presets import architecture_of
from rl_lm.model.tokenizer import byte_tokenizer
from rl_lm.objectives import supervised_objective
from rl_lm.programs import Program
from rl_lm.sampling import Request, Sampler, SamplingParams
from rl_lm.sampling.sampler import cast_matrices
from rl_lm.training.annotators import (
  OldOutputs,
  needed_annotators,
  old_logprobs,
  reference_logprobs,
  sampler_as_old,
)
from rl_lm.training.learner import Learner
from rl_lm.training.run import Run
from rl_lm.types import Batch, Episode, Example, PyTree, needs_reference

# Enough to fill any decode batch.
_EVALUATION_PROMPTS = 4096


def describe_run(config: ConfigDict, devices: Sequence[Any]) -> tuple[Run, list[Program]]:
  """Returns a run with no weights, and its programs. No data or tokenizer is read."""
  layouts = meshes.make_meshes(config.mesh, devices)
  run = models.make_run(config, _architecture(config), byte_tokenizer(), *layouts)
  return run, [*_warm_start(config, run), *_rl(config, run)]


def _architecture(config: ConfigDict) -> Architecture:
  if config.model.name in ("", models.SCRATCH):
    return models.open_card(config).arch
  arch = architecture_of(config.model.name)
  return dataclasses.replace(arch, lora=lora.choose_lora(arch.projections, **config.model.lora))


def _warm_start(config: ConfigDict, run: Run) -> Iterator[Program]:
  if steps := config.supervised.steps:
    optimizer = resolve.optimizer_of("supervised.optimizer", config.supervised.optimizer, steps)
    learner = Learner(run, supervised_objective(), optimizer)
    state = {"policy": run.abstract_params, "optimizer state": learner.abstract_state}
    for program in _update(learner, _microbatch(config, run, {})):
      yield _beside(state, program, ", warm start")


def _rl(config: ConfigDict, run: Run) -> Iterator[Program]:
  rollout, updates = config.rollout, config.rl.minibatches * config.rl.epochs
  objective = resolve.objective_of(config)
  optimizer = resolve.optimizer_of("optimizer", config.optimizer, config.rl.steps * updates)
  learner = Learner(run, objective, optimizer, rollout.temperature, rollout.max_new_tokens)
  advantage = names.seam(config, "advantage.name", config.advantage.name)
  wrappers = [names.find("rollout.collector", name) for name in names.listed(rollout.collector)]
  trained, _ = lora.split(run.abstract_params)
  yield Program(
    "start the optimizer", learner.init_state, (trained,), {"policy": run.abstract_params}
  )

  # Each batch in flight keeps the head that sampled it. The gradient reads the oldest.
  heads = [_sampler_head(learner) for _ in range(rollout.max_staleness)]
  own = learner.updates.get("heads")
  state = {
    "policy": run.abstract_params,
    "optimizer state": learner.abstract_state,
    "reference": _another(trained) if needs_reference(objective, advantage, *wrappers) else None,
    "objective's heads": own and (own.abstract, own.abstract_state),
    "heads of the batches ahead": heads,
  }
  given, beside = run.abstract_params, state
  if run.samples_apart:
    cast = jax.eval_shape(lambda p: cast_matrices(p, run.sampler_decoder.dtype), given)
    given = meshes.abstract_weights(run.sampler_mesh, cast)
    waiting = [_another(given) for _ in range(rollout.max_staleness)]
    beside = {"weights handed over": [given, *waiting]}
  yield from (
    _beside(beside, program)
    for program in _sampling(config, run, given, objective.needs_sampler_distribution)
  )

  annotators = needed_annotators(config, objective, advantage)
  batch = _microbatch(config, run, {}, objective.together)
  held, passes = {"sampler's head": _sampler_head(learner)}, []
  named = ["sampler_logprob", "sampler_entropy"]
  if sampler_as_old in annotators or old_logprobs in annotators:
    named.append("old_logprob")
  if reference_logprobs in annotators:
    named.append("reference_logprob")
  if old_logprobs in annotators or reference_logprobs in annotators:
    passes.append(("log-probs", run.logprob_program, run.abstract_params))
  if own and OldOutputs(objective) in annotators:
    named += ["old_logprob", "old_entropy", "old_value", "value_target"]
    params = run.abstract_params | {"heads": own.abstract}
    passes.append(("values", run.output_program(objective), params))
  for name, function, params in passes:
    yield _beside(state, Program(name, function, (params, batch), held, positions=batch.mask.size))
  columns = dict.fromkeys(named, np.zeros((), np.float32))
  if objective.needs_sampler_distribution:
    columns["sampler_hidden"] = np.zeros(run.decoder.arch.width, run.sampler_decoder.dtype)
  for program in _update(learner, _microbatch(config, run, columns, objective.together)):
    yield _beside(state, program)


def _update(learner: Learner, batch: Batch) -> Iterator[Program]:
  weights = {name: update.abstract for name, update in learner.updates.items()}
  params = learner.joined(weights | {"policy": learner.run.abstract_params})
  trained, _ = lora.split(learner.run.abstract_params)
  gradients = _another(weights)
  gradient, update = learner.joined(gradients), learner.updates["policy"]
  coefficients = {name: np.float32(x) for name, x in learner.objective.coefficients.items()}
  head = _sampler_head(learner)
  held = {"gradient": gradient, "sampler's head": head}
  arguments = gradient, params, batch, coefficients, head
  yield Program("gradient", learner.accumulate, arguments, held, positions=batch.mask.size)
  yield Program("update", update.apply, (trained, update.abstract_state, gradients["policy"]), held)


def _sampler_head(learner: Learner) -> PyTree:
  if not learner.objective.needs_sampler_distribution:
    return None
  run = learner.run
  head = jax.eval_shape(run.sampler_decoder.head, run.abstract_params)
  return meshes.abstract_weights(run.mesh, {"embed": head})["embed"]


def _sampling(config: ConfigDict, run: Run, params: PyTree, keep_hidden: bool) -> Iterator[Program]:
  sampler, rollout = run.generator, config.rollout
  assert isinstance(sampler, Sampler)

  def programs(prompts: int, samples: int, sampling: SamplingParams) -> list[Program]:
    rest = (0,) * (models.prompt_limit(config, run) - 1)
    distinct = [
      (i, *rest) for i in range(min(prompts, 2 * rollout.max_rows + run.sampler_mesh.size))
    ]
    return sampler.programs(params, [Request(p, ()) for p in distinct] * samples, sampling)

  training = dataclasses.replace(
    models.training_sampling(config, run.tokenizer), keep_hidden=keep_hidden
  )
  wrappers = (names.find("rollout.collector", name) for name in names.listed(rollout.collector))
  each = math.prod(w.prompts_per_row(config) for w in wrappers if hasattr(w, "prompts_per_row"))
  yield from programs(rollout.prompts_per_step * each, rollout.group_size, training)
  if config.data.eval or config.data.validation:
    # With fewer samples of a prompt, more prompts lie in the prefix cache.
    count = config.eval.max_examples or _EVALUATION_PROMPTS
    for program in programs(
      count, config.eval.samples, models.evaluation_sampling(config, run.tokenizer)
    ):
      if not program.makes:  # The weights are gathered as for training.
        yield _beside({}, program, ", evaluation")


def _microbatch(
  config: ConfigDict, run: Run, columns: Mapping[str, np.ndarray], together: int = 1
) -> Batch:
  """Describes the longest rows: full ones, or `together` whole episodes if that is more."""
  longest = models.prompt_limit(config, run) - 1 + together * config.rollout.max_new_tokens
  length = max(run.row_tokens, longest)
  zeros = np.zeros(length, np.int32)
  values = {name: np.broadcast_to(x, (length, *x.shape)) for name, x in columns.items()}
  episode = Episode(Example("", ""), (0,), zeros, zeros == 0, zeros, columns=values)
  batch, _ = next(pack([episode], [1.0], length))

  def on_every_device(x: np.ndarray) -> jax.ShapeDtypeStruct:
    shape = run.rows, *x.shape[1:]
    return jax.ShapeDtypeStruct(
      shape, x.dtype, sharding=meshes.sharding(run.mesh, shape, [meshes.ROWS])
    )

  return jax.tree.map(on_every_device, batch)


def _another(tree: PyTree) -> PyTree:
  return jax.tree.map(copy.copy, tree)


def _beside(held: Mapping[str, PyTree], program: Program, suffix: str = "") -> Program:
  return dataclasses.replace(program, name=program.name + suffix, held={**held, **program.held})
