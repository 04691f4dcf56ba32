"""Our shipped configs against TRL's trainers, on identical tensors.

The trainers are real, and make their own batches, advantages and losses. Only what their models
would compute is put in: the completions, and the log-probs of each.
"""

import dataclasses
import types

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rl_lm import objectives
from rl_lm.commands import names, resolve
from rl_lm.config import changed, load_config
from rl_lm.data.packing import pack
from rl_lm.model.weights import save_weights
from rl_lm.types import TokenStats
from tests.helpers import episode, oracle, random_params, tiny_card, tiny_decoder
from tests.objectives.packing import differentiate, means

LIMIT, GROUP = 9, 4
LENGTHS = [1, 9, 4, 2, 7, 3, 5, 6, 8, 2, 1, 4, 3, 6, 2, 5]
REWARDS = [1, 0, 0, 0.5, -1, -1, -0.5, 2, 0, 1, 1, 0, 1, 1, 1, 1]
# Our config, our further keys, and TRL's settings for the same loss.
METHODS = {
  "grpo": ("grpo", {}, {}),
  "grpo_by_sequence": ("grpo", {"objective.reduction": "sequence_mean"}, dict(loss_type="grpo")),
  "dr_grpo": ("dr_grpo", {}, dict(loss_type="dr_grpo", scale_rewards="none")),
  "dapo": ("dapo", {}, dict(loss_type="dapo", epsilon_high=0.28, delta=10.0)),
  "gspo": (
    "gspo",
    {},
    dict(loss_type="grpo", importance_sampling_level="sequence", epsilon=3e-4, epsilon_high=4e-4),
  ),
  "cispo": ("cispo", {}, dict(loss_type="cispo", epsilon_high=5.0)),
}
PENALTIES = {
  "no_kl": ({}, {}),
  "weighted_k3": ({"objective.kl_coefficient": 0.3}, dict(beta=0.3)),
  "k3": (
    {"objective": {"kl_coefficient": 0.3, "kl_estimator": "k3"}},
    dict(beta=0.3, use_bias_correction_kl=False),
  ),
}


def draw_logprobs():
  """Returns four tables of shape [episodes, LIMIT], far enough apart for every clip to act."""
  random, shape = np.random.default_rng(0), (len(LENGTHS), LIMIT)
  now = -random.uniform(2, 4, shape)
  old = now + random.normal(0, 0.3, shape)
  old[1, 2] = old[3, 1] = -7  # Ratios above 20, with an advantage of each sign.
  others = {"sampler": old + random.normal(0, 0.5, shape), "reference": random.normal(now, 0.5)}
  tables = {"logprob": now, "old_logprob": old} | {f"{k}_logprob": x for k, x in others.items()}
  return {name: np.float32(table) for name, table in tables.items()}


LOGPROBS = draw_logprobs()
MASK = np.arange(LIMIT)[None] < np.array(LENGTHS)[:, None]
COMPLETIONS = [[5] * length for length in LENGTHS]


def assert_agree(found, expected):
  assert_allclose(found, expected, rtol=1e-5, atol=1e-7)


def our_episodes(config, rewards, size=GROUP):
  episodes = [
    episode([1, 2], tokens, reward, **{k: x[i, : len(tokens)] for k, x in LOGPROBS.items()})
    for i, (tokens, reward) in enumerate(zip(COMPLETIONS, rewards, strict=True))
  ]
  groups = [episodes[i : i + size] for i in range(0, len(episodes), size)]
  found = names.seam(config, "advantage.name", config.advantage.name)(groups)
  values = [x for group in found for x in group]
  return [e.with_columns(advantage=x) for e, x in zip(episodes, values, strict=True)]


def our_loss(config, episodes):
  """Returns the loss, the metrics, and the gradient in the layout of `LOGPROBS`."""
  objective = resolve.objective_of(config)
  weights = objectives.episode_weights(objective.reduction, np.array(LENGTHS), LIMIT)
  ((batch, places),) = pack(episodes, weights, 128, together=objective.together)
  stats = TokenStats(batch.columns["logprob"], np.zeros_like(batch.weight))
  loss, metrics, gradient = jax.jit(differentiate(objective))(stats, batch)
  table = np.zeros(MASK.shape)
  for index, place in places.items():
    table[index, MASK[index]] = np.asarray(gradient.logprob)[place]
  return float(loss), means(metrics), table


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
  folder = tmp_path_factory.mktemp("model")
  save_weights(folder, random_params(tiny_decoder(num_key_value_heads=4)))
  tiny_card().save(folder)
  return folder


@dataclasses.dataclass
class Trl:
  """Builds TRL's trainers, and runs their losses."""

  folder: str
  output: str

  def trainer(self, kind, settings, rows, **arguments):
    trl = oracle("trl")
    options = dict(output_dir=self.output, use_cpu=True, bf16=False, report_to="none")
    options |= dict(per_device_train_batch_size=len(rows), activation_checkpointing=False)
    trainer = getattr(trl, f"{kind}Trainer")(
      self.folder,
      args=getattr(trl, f"{kind}Config")(**options, **settings),
      train_dataset=oracle("datasets").Dataset.from_list(rows),
      **arguments,
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1  # As its loop would set it.
    return trainer

  def online(self, kind, settings, rewards):
    """Returns the trainer, and the batch that it makes of our completions and rewards."""
    rows = [{"prompt": "ab"} for _ in LENGTHS]
    sizes = dict(num_generations=GROUP, max_completion_length=LIMIT, pad_to_multiple_of=None)
    trainer = self.trainer(
      kind,
      sizes | dict(num_iterations=2) | settings,
      rows,
      reward_funcs=lambda completions, **kwargs: rewards,
    )
    sampled = [
      row[mask].tolist() for row, mask in zip(LOGPROBS["sampler_logprob"], MASK, strict=True)
    ]
    written = (COMPLETIONS, sampled, None) if kind == "GRPO" else COMPLETIONS
    trainer._generate_single_turn = lambda *arguments: written
    answer_with(trainer.model, LOGPROBS["old_logprob"])
    if trainer.ref_model is not None:
      answer_with(trainer.ref_model, LOGPROBS["reference_logprob"])
    return trainer, trainer._generate_and_score_completions(rows)


@pytest.fixture
def trl(model_folder, tmp_path, monkeypatch):
  oracle("trl")
  monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda *args, **kwargs: None)
  return Trl(str(model_folder), str(tmp_path))


def answer_with(model, table):
  """Makes the model give these log-probs to the completions. Returns them as a leaf tensor."""
  torch = oracle()
  leaf = torch.tensor(table, requires_grad=True)

  def forward(labels, **kwargs):
    scored = labels[:, 1:] != -100  # TRL's head scores these places, and gives 0 elsewhere.
    padded = torch.nn.functional.pad(leaf, (scored.shape[1] - LIMIT, 0))
    zeros = torch.zeros(scored.shape)
    unused = dict(entropy=zeros, mean_logits=zeros, is_top1=zeros.bool())
    return types.SimpleNamespace(log_probs=padded * scored, **unused)

  model.forward = forward
  return leaf


def their_loss(trainer, inputs, order=slice(None)):
  leaf = answer_with(trainer.model, LOGPROBS["logprob"][order])
  loss = trainer.compute_loss(trainer.model, inputs)
  loss.backward()
  gradient = np.zeros(MASK.shape)
  gradient[order] = leaf.grad.numpy()
  return loss.item(), {name: x[-1] for name, x in trainer._metrics["train"].items()}, gradient


def compare(config, trainer, inputs):
  """Returns both sides' metrics, once their advantages, losses and gradients have agreed."""
  episodes = our_episodes(config, REWARDS)
  advantages = np.array([e.columns["advantage"][0] for e in episodes])
  # GRPO's epsilons differ, which `test_advantages` pins down. The losses get the same numbers.
  assert_allclose(advantages, inputs["advantages"].numpy(), rtol=3e-4, atol=1e-7)
  ours = our_loss(config, episodes)
  theirs = their_loss(trainer, inputs | {"advantages": oracle().tensor(advantages)})
  assert_agree(ours[0], theirs[0])
  assert_agree(ours[2], theirs[2])
  assert np.count_nonzero(ours[2]) > 10
  return ours[1], theirs[1]


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("method", METHODS)
def test_policy_losses(trl, method, penalty):
  (name, keys, settings), (kl_keys, kl_settings) = METHODS[method], PENALTIES[penalty]
  config = changed(load_config(name), keys | kl_keys)
  ours, theirs = compare(config, *trl.online("GRPO", settings | kl_settings, REWARDS))
  fractions = {name: x for name, x in ours.items() if name.endswith("_fraction")}
  assert fractions and all(0 < x < 1 for x in fractions.values())
  if method not in ("gspo", "cispo"):  # There TRL counts episodes, or positive advantages only.
    assert_agree(ours["clip_low_fraction"], theirs["clip_ratio/low_mean"])
    assert_agree(ours["clip_high_fraction"], theirs["clip_ratio/high_mean"])
  if kl_settings:
    assert_agree(ours["kl"], theirs["kl"])


@pytest.mark.parametrize("outside, mode", [("truncate", "truncate"), ("zero", "mask")])
@pytest.mark.parametrize("level", ["token", "sequence"])
def test_truncated_importance_sampling(trl, level, outside, mode):
  settings = dict(mode=f"{level}_{mode}", clip_min=0.5, clip_max=2.0)
  settings = {f"vllm_importance_sampling_{key}": value for key, value in settings.items()}
  trainer, inputs = trl.online("GRPO", settings | dict(beta=0.3), REWARDS)
  trainer.use_vllm = True  # The loss corrects only then. Generation is over, so none is started.
  keys = {
    "objective": {"correction": "truncated_importance", "kl_coefficient": 0.3},
    "truncated_importance": dict(level=level, outside=outside, floor=0.5, cap=2.0),
  }
  ours, theirs = compare(changed(load_config("grpo"), keys), trainer, inputs)
  share = theirs["sampling/frac_modified_importance_sampling_ratio"]
  assert 0 < share < 1
  assert_agree(ours["importance_truncated_fraction"], share)
  assert_agree(ours["importance_weight"], theirs["sampling/importance_sampling_ratio/mean"])


def test_rloo(trl):
  ours, theirs = compare(load_config("rloo"), *trl.online("RLOO", dict(beta=0.0), REWARDS))
  for side in ("low", "high"):
    assert ours[f"clip_{side}_fraction"] > 0
    assert_agree(ours[f"clip_{side}_fraction"], theirs[f"clip_ratio/{side}_mean"])


@pytest.mark.parametrize(
  "kind, settings, estimator",
  [
    ("GRPO", {}, lambda rewards: objectives.grpo(rewards, eps=1e-4)),
    ("GRPO", dict(scale_rewards="none"), objectives.dr_grpo),
    ("RLOO", dict(beta=0.0), objectives.rloo),
  ],
)
def test_advantages(trl, kind, settings, estimator):
  rewards = [None if index == 7 else reward for index, reward in enumerate(REWARDS)]
  _, inputs = trl.online(kind, settings, rewards)
  ours = [estimator(group) for group in np.array(rewards, float).reshape(-1, GROUP)]
  assert_agree(np.concatenate(ours), inputs["advantages"].numpy())


@pytest.mark.parametrize("beta", [0.1, 0.5])
@pytest.mark.parametrize("name, loss_type", [("dpo", "sigmoid"), ("ipo", "ipo")])
def test_preference_losses(trl, name, loss_type, beta):
  config = changed(load_config(name), {f"{name}.beta": beta})
  ours = our_loss(config, our_episodes(config, [1, 0] * (len(LENGTHS) // 2), size=2))

  rows = [{"prompt": "ab", "chosen": "c", "rejected": "d"}]
  trainer = trl.trainer("DPO", dict(loss_type=loss_type, beta=beta, pad_to_multiple_of=None), rows)
  pairs = zip(COMPLETIONS[::2], COMPLETIONS[1::2], strict=True)
  inputs = trainer.data_collator(
    [dict(prompt_ids=[1, 2], chosen_ids=first, rejected_ids=second) for first, second in pairs]
  )
  order = np.r_[0 : len(LENGTHS) : 2, 1 : len(LENGTHS) : 2]  # All chosen, then all rejected.
  answer_with(trainer.ref_model, LOGPROBS["reference_logprob"][order])
  theirs = their_loss(trainer, inputs, order)
  assert_agree(ours[0], theirs[0])
  assert_agree(ours[2], theirs[2])
  assert ours[2][MASK].all()
