"""One trial of Tunix. Settings: `micro` (prompts per backward pass)."""

import functools
import importlib.metadata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import numpy as np
import optax
import transformers
import tunix
from flax import nnx
from tunix.models.llama3 import model as llama
from tunix.models.llama3.params import create_model_from_safe_tensors

from benchmarks.speed.workload import LEARNING_RATE, MODEL, Trial, spread_reward


def load_model(mesh: jax.sharding.Mesh) -> Any:
  """Reads SmolLM2 as Tunix's Llama 3."""
  hf = transformers.AutoConfig.from_pretrained(MODEL).to_dict()
  theta = hf["rope_parameters"]["rope_theta"]
  # Tunix 0.1.7 never passes the config's base to its rotation.
  llama.apply_rope = functools.partial(llama.apply_rope, rope_theta=theta)
  names = {
    "num_layers": "num_hidden_layers",
    "vocab_size": "vocab_size",
    "embed_dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "num_heads": "num_attention_heads",
    "head_dim": "head_dim",
    "num_kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
    "weight_tying": "tie_word_embeddings",
  }
  config = llama.ModelConfig(rope_theta=theta, **{ours: hf[key] for ours, key in names.items()})
  folder = Path(huggingface_hub.hf_hub_download(MODEL, "model.safetensors")).parent
  return create_model_from_safe_tensors(str(folder), config, mesh, dtype=jax.numpy.float32)


def main() -> None:
  trial = Trial()
  work, tokenizer = trial.workload, transformers.AutoTokenizer.from_pretrained(MODEL)
  prompts = trial.prompts(tokenizer)
  longest = max(len(tokenizer.encode(prompt)) for prompt in prompts)
  # Tunix would mask SmolLM2's own pad token inside chats, and put a BOS before each prompt.
  tokenizer.pad_token, tokenizer.bos_token = "<empty_output>", None

  mesh = jax.sharding.Mesh(np.array([jax.devices()[:1]]), ("fsdp", "tp"))
  training = tunix.RLTrainingConfig(
    actor_optimizer=optax.adamw(LEARNING_RATE, weight_decay=0.0),
    max_steps=work.steps,
    eval_every_n_steps=work.steps + 1,
    mini_batch_size=work.prompts_per_step,
    rollout_micro_batch_size=work.prompts_per_step,
    train_micro_batch_size=trial.settings["micro"],
    metrics_logging_options=None,
  )
  rollout = tunix.RolloutConfig(
    max_prompt_length=longest,
    max_tokens_to_generate=work.new_tokens,
    kv_cache_size=longest + work.new_tokens,
    temperature=1.0,
    top_p=1.0,
    top_k=None,
    eos_tokens=None if work.ragged else [-1],
  )
  layout = tunix.ClusterConfig(
    role_to_mesh=dict.fromkeys([tunix.Role.ACTOR, tunix.Role.ROLLOUT], mesh),
    rollout_engine="vanilla",
    training_config=training,
    rollout_config=rollout,
  )
  cluster = tunix.RLCluster(actor=load_model(mesh), tokenizer=tokenizer, cluster_config=layout)
  cluster.generate = trial.timing(cluster.generate)

  def count_tokens(logged: Any) -> None:
    if lengths := logged.metrics.get("completions/mean_length"):
      trial.tokens.append(round(np.mean(lengths[0]) * work.prompts_per_step * work.group_size))

  def end_step() -> None:
    jax.block_until_ready(nnx.state(cluster.actor_trainer.model))
    trial.end_step()

  def batches() -> Iterator[dict[str, np.ndarray]]:
    for step, batch in enumerate(np.reshape(prompts, (work.steps, -1))):
      if step:  # Tunix asks for a batch once the last one is trained on.
        end_step()
      yield {"prompts": batch}

  def reward(completions: list[str], **_: Any) -> list[float]:
    return spread_reward(completions)

  cluster.with_external_metrics_logger(count_tokens)
  grpo = tunix.GRPOConfig(num_generations=work.group_size, num_iterations=1, beta=0.0)
  with mesh:
    tunix.GRPOLearner(cluster, grpo, reward).train(batches())
  end_step()
  trial.report(importlib.metadata.version("google-tunix"))


if __name__ == "__main__":
  main()
