import dataclasses
import json

import pytest

from rl_lm.config import default_config
from rl_lm.errors import UserError
from rl_lm.model.tokenizer import byte_tokenizer
from rl_lm.rewards.reward_model import RewardModel
from rl_lm.types import Example
from tests.helpers import episode, oracle

TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>.{% endfor %}"


def save_classifier(folder, family="llama", template=None, **options):
  torch, transformers = oracle(), oracle("transformers")
  sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2)
  sizes |= dict(intermediate_size=16, vocab_size=257, max_position_embeddings=64)
  options = sizes | dict(num_labels=1, initializer_range=0.3) | options
  torch.manual_seed(0)
  config = transformers.AutoConfig.for_model(family, **options)
  model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
  tokenizer = byte_tokenizer().backend
  tokenizer.chat_template = template
  model.save_pretrained(folder)
  tokenizer.save_pretrained(folder)
  return model, tokenizer


def answered(*texts):
  return [
    dataclasses.replace(episode([1], [1]), example=Example("d:1", "Q"), text=t) for t in texts
  ]


@pytest.mark.parametrize(
  ("family", "template", "pad"),
  [("llama", TEMPLATE, 256), ("llama", None, None), ("gpt2", None, 256)],
)
def test_scores_are_those_of_transformers(tmp_path, family, template, pad):
  model, tokenizer = save_classifier(tmp_path, family, template, pad_token_id=pad)
  texts = ["yes", "yes, it is", "", "x" * 64]
  *scores, too_long = RewardModel(str(tmp_path), config=default_config())(answered(*texts))
  for text, score in zip(texts, scores, strict=False):
    whole = f"[user]Q<|end|>.[assistant]{text}<|end|>." if template else f"Q{text}<|end|>"
    expected = model(tokenizer(whole, return_tensors="pt").input_ids).logits.item()
    assert score.total == pytest.approx(expected, abs=1e-4)
  assert too_long.total is None and "64 tokens" in too_long.error


@pytest.mark.parametrize(
  ("config", "named"),
  [
    ({"architectures": ["LlamaForCausalLM"]}, "must be a ...ForSequenceClassification"),
    ({"architectures": ["LlamaForSequenceClassification"]}, "has 2 labels"),
    ({"architectures": ["BertForSequenceClassification"], "num_labels": 1}, "not supported"),
  ],
)
def test_another_kind_of_model_is_refused(tmp_path, config, named):
  (tmp_path / "config.json").write_text(json.dumps(config))
  with pytest.raises(UserError, match=named):
    RewardModel(str(tmp_path), config=default_config())


def test_a_recipe_that_trains_none_needs_a_name():
  with pytest.raises(UserError, match=r"reward_model\.name is empty"):
    RewardModel(config=default_config())
