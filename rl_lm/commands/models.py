"""The model that a config or a workdir names, and how it samples."""

import dataclasses

import jax
from absl import logging
from jax.sharding import Mesh
from ml_collections import ConfigDict

from rl_lm.caches import cache_folder
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands import names
from rl_lm.data.media import media_fields
from rl_lm.errors import UserError
from rl_lm.media.encoders import Encoders, check_same_senses, with_senses
from rl_lm.memory import return_compilers_memory
from rl_lm.mesh import make_meshes
from rl_lm.model import lora
from rl_lm.model.architecture import Architecture
from rl_lm.model.card import ModelCard
from rl_lm.model.decoder import Decoder
from rl_lm.model.hub import SCRATCH
from rl_lm.model.presets import architecture_of
from rl_lm.model.tokenizer import Tokenizer
from rl_lm.model.vocabulary import load_grown, with_tokens
from rl_lm.model.weights import DTYPES, load_weights
from rl_lm.rollout.conversation import Budget
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.rollout.seams import Environment
from rl_lm.sampling import SamplingParams
from rl_lm.training.run import Run
from rl_lm.types import PyTree


def open_model(
  config: ConfigDict, trained: Workdir | None, environment: Environment | None = None
) -> tuple[ModelCard, Run, PromptEncoder]:
  """Returns all of the model but its weights. It is the `trained` workdir's, or `model.name`."""
  _keep_compiled_programs()
  return_compilers_memory()
  meshes, data = make_meshes(config.mesh), config.data
  card = open_card(config, trained)
  encoders = Encoders(card, config.media.cache)
  if encoders.widths and not media_fields(config):
    logging.warning("The model reads media, but gets none. Name their column in data.image_field.")
  run = make_run(config, card.arch, card.tokenizer, *meshes, encoders)
  wording = data.system_prompt, data.instruction, getattr(environment, "briefing", "")
  return card, run, PromptEncoder(card.tokenizer, data.chat, *wording, encoders)


def make_run(
  config: ConfigDict,
  arch: Architecture,
  tokenizer: Tokenizer,
  mesh: Mesh,
  sampler_mesh: Mesh,
  encoders: Encoders | None = None,
) -> Run:
  """Returns a run with no weights. It touches no device."""
  model, rollout = config.model, config.rollout
  if rollout.max_new_tokens >= arch.context_length:
    raise UserError(
      f"rollout.max_new_tokens ({rollout.max_new_tokens}) leaves no room for a prompt in the "
      f"model's context of {arch.context_length} tokens. Lower it."
    )
  return Run(
    Decoder(arch, DTYPES[model.dtype], model.remat),
    tokenizer,
    mesh,
    seed=config.seed,
    temperature=rollout.temperature,
    row_tokens=config.rl.microbatch_tokens,
    max_rows=rollout.max_rows,
    usual_rows=rollout.prompts_per_step * rollout.group_size,
    sampler_mesh=sampler_mesh,
    sampler_dtype=DTYPES[rollout.dtype or model.dtype],
    encoders=encoders,
  )


def open_card(config: ConfigDict, trained: Workdir | None = None) -> ModelCard:
  """Returns the model's description. A checkpoint has its own run's adapters, or none."""
  model = config.model
  if trained:
    card, model = ModelCard.load(trained.model_card), trained.read_identity()["config"]["model"]
    card = dataclasses.replace(card, vision=card.vision and model["name"])  # Frozen, so not saved.
    check_same_senses(card, config.media)
  elif model.name == SCRATCH:
    card = with_senses(ModelCard.from_scratch(**model.scratch), config.media)
  elif model.name:
    card = with_senses(ModelCard.load(model.name), config.media)
  else:
    raise UserError("No model is named. Pass --config.model.name=HUB_ID_OR_FOLDER.")
  if "lora" in model:
    card = card.with_lora(**model["lora"], base=None if model["name"] == SCRATCH else model["name"])
  if trained or not config.model.new_tokens:
    return card
  return with_tokens(card, names.seam(config, "model.new_tokens", config.model.new_tokens))


def prompt_limit(config: ConfigDict, run: Run) -> int:
  """Returns the longest prompt that the config allows and that leaves room for its response."""
  room = run.decoder.arch.context_length - config.rollout.max_new_tokens
  return min(config.rollout.max_prompt_tokens, room)


def initial_params(config: ConfigDict, run: Run) -> PyTree:
  """Returns the weights of `model.name`, with any new adapters and projectors, on the mesh."""
  shardings = jax.tree.map(lambda leaf: leaf.sharding, run.abstract_params)
  key = jax.random.key(config.seed)
  if config.model.name == SCRATCH:
    return run.decoder.random_params_on(run.mesh, key)
  added = set(run.decoder.arch.projectors)
  added -= set(architecture_of(config.model.name).projectors if added else ())

  def new_and_stored(params: PyTree) -> tuple[PyTree, PyTree]:
    new, stored = lora.detach(params)
    return new | {f"{sense}_embed": stored.pop(f"{sense}_embed") for sense, _ in added}, stored

  abstract = new_and_stored(run.abstract_params)[1]
  if config.model.new_tokens:
    base = load_grown(config.model.name, abstract, run.tokenizer, key)
  else:
    base = load_weights(config.model.name, abstract)
  if not (run.decoder.arch.lora.rank or added):
    return base

  def fresh(key: jax.Array) -> PyTree:  # The compiler drops the rest of the random model.
    return new_and_stored(run.decoder.random_params(key))[0]

  return lora.join(jax.jit(fresh, out_shardings=new_and_stored(shardings)[0])(key), base)


def training_sampling(config: ConfigDict, tokenizer: Tokenizer) -> SamplingParams:
  """Returns how rollouts are drawn."""
  rollout = config.rollout
  return SamplingParams(
    rollout.max_new_tokens,
    rollout.temperature,
    stop_ids=() if rollout.ignore_eos else tokenizer.stop_ids,
    stop_strings=tuple(rollout.stop_strings),
  )


def budget_of(config: ConfigDict) -> Budget:
  """Returns the limits of a conversation with an environment."""
  return Budget(*(config.rollout[key] for key in Budget._fields))


def evaluation_sampling(config: ConfigDict, tokenizer: Tokenizer) -> SamplingParams:
  """Returns how evaluations and `--mode=sample` draw."""
  sampling, settings = training_sampling(config, tokenizer), config.eval
  temperature = sampling.temperature if settings.temperature is None else settings.temperature
  return dataclasses.replace(
    sampling, temperature=temperature, top_k=settings.top_k, top_p=settings.top_p
  )


def _keep_compiled_programs() -> None:
  """Turns on JAX's persistent compilation cache, unless the user has placed it already."""
  if not jax.config.values["jax_compilation_cache_dir"]:
    jax.config.update("jax_compilation_cache_dir", str(cache_folder("jax")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
