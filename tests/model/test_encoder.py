"""The sentence encoder, against transformers on PyTorch."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from rl_lm.errors import UserError
from rl_lm.model import encoder
from rl_lm.model.encoder import SentenceEncoder
from tests.helpers import oracle

WORDS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *"abcdefgh"]
SIZES = {
  "vocab_size": len(WORDS),
  "hidden_size": 16,
  "intermediate_size": 24,
  "num_hidden_layers": 2,
  "num_attention_heads": 4,
  "max_position_embeddings": 40,
  "pad_token_id": 1,
}
TEXTS = ["a b c", "", "h g f e d c b a a b", "A b c", "b ? c", "a b c"]


def save(folder, kind="Bert", head="Model", **config):
  """Returns a function from texts to the oracle's states, for a new random model in `folder`."""
  torch, transformers = oracle(), oracle("transformers")
  torch.manual_seed(0)
  model = getattr(transformers, kind + head)(
    getattr(transformers, f"{kind}Config")(**SIZES, **config)
  )
  for weights in model.parameters():  # Biases and norms start at 0 and 1, and would hide a mix-up.
    torch.nn.init.normal_(weights, std=0.5)
  model.eval().save_pretrained(folder)
  tokenizer = transformers.BertTokenizer({w: i for i, w in enumerate(WORDS)}, do_lower_case=False)
  tokenizer.save_pretrained(folder)

  def states(texts):
    with torch.no_grad():
      ids = (torch.tensor([tokenizer.encode(text)]) for text in texts)
      return [model.base_model(own).last_hidden_state[0].numpy() for own in ids]

  return states


def describe(folder, pooling=(), modules=("Transformer", "Pooling"), general=(), **text):
  """Writes the files that sentence-transformers adds."""
  (folder / "1_Pooling").mkdir(exist_ok=True)
  listed = [
    {"path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
    for n, kind in enumerate(modules)
  ]
  files = {"modules": listed, "1_Pooling/config": dict(pooling), "sentence_bert_config": text}
  for name, content in (files | {"config_sentence_transformers": dict(general)}).items():
    (folder / f"{name}.json").write_text(json.dumps(content))
  return folder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
  folder = tmp_path_factory.mktemp("bert")
  return folder, save(folder)


@pytest.fixture
def folder(saved, tmp_path):
  return shutil.copytree(saved[0], tmp_path / "bert")


@pytest.fixture
def states(saved):
  return saved[1]


def close(expected):
  return pytest.approx(np.array(expected), abs=2e-5)


def means(states):
  return [own.mean(0) for own in states]


def test_a_plain_bert_gives_the_mean_of_transformers_states(folder, states):
  embed = SentenceEncoder(folder)
  assert embed(TEXTS) == close(means(states(TEXTS)))
  assert embed([]).shape == (0, 16) and embed(TEXTS).dtype == np.float32
  assert embed(["b \ud83d c"]) == close(embed(["b ? c"]))
  with pytest.raises(TypeError, match="list of texts"):
    embed("a b")


def test_roberta_starts_its_positions_later_and_a_head_is_left_out(tmp_path):
  states = save(tmp_path, "XLMRoberta", "ForMaskedLM", hidden_act="gelu_new", layer_norm_eps=0.1)
  embed = SentenceEncoder(tmp_path)
  assert embed(TEXTS) == close(means(states(TEXTS))) and embed.max_tokens == 38


def test_the_oldest_names_of_norms_are_read(folder, states):
  tensors = safetensors.numpy.load_file(path := folder / "model.safetensors")
  old = {
    f"bert.{name}".replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
    for name, x in tensors.items()
  }
  path.unlink()
  safetensors.numpy.save_file(old, path)
  assert SentenceEncoder(folder)(TEXTS) == close(means(states(TEXTS)))


@pytest.mark.parametrize(
  ("pooling", "expected"),
  [
    ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda x: x[0]),
    (
      {"pooling_mode_mean_sqrt_len_tokens": True, "pooling_mode_max_tokens": True},
      lambda x: np.r_[x.max(0), x.mean(0) * 5**0.5],
    ),
    ({"pooling_mode": "weightedmean"}, lambda x: np.array([1, 2, 3, 4, 5]) @ x / 15),
    ({"pooling_mode": ["lasttoken", "cls"]}, lambda x: np.r_[x[4], x[0]]),
  ],
)
def test_pooling_and_normalising_follow_the_files(pooling, expected, folder, states):
  vector = expected(*states(["a b c"]))
  assert SentenceEncoder(describe(folder, pooling))(["a b c"]) == close([vector])
  describe(folder, pooling, ("Transformer", "Pooling", "Normalize"))
  assert SentenceEncoder(folder)(["a b c"]) == close([vector / np.linalg.norm(vector)])


def test_case_and_the_default_prompt_follow_the_files(folder, states):
  general = {"prompts": {"query": "h ", "other": "g "}, "default_prompt_name": "query"}
  embed = SentenceEncoder(describe(folder, general=general, do_lower_case=True))
  assert embed(["A b"]) == close(means(states(["h a b"])))


def test_a_long_text_is_cut_with_one_warning_or_read_in_windows(folder, states, caplog):
  text = "a b c d e f g h " * 2 + "c c"
  describe(folder, max_seq_length=16)
  start, rest = means(states(["a b c d e f g h a b c d e f", "g h c c"]))
  average = SentenceEncoder(folder, long_texts="average")([text, "g h c c"])
  assert average == close([(16 * start + 6 * rest) / 22, rest]) and not caplog.messages
  embed = SentenceEncoder(folder)
  assert embed([text, "g h c c"]) == close([start, rest]) and embed([text]) == close([start])
  (warning,) = caplog.messages
  assert "first 16 tokens, and 1 of 2 texts are longer" in warning


def test_few_shapes_serve_all_lengths_and_counts(folder, monkeypatch):
  shapes = set()

  def program(params, ids, mask):
    shapes.add(ids.shape)
    return np.broadcast_to(mask.sum(1)[:, None, None], (*ids.shape, 16))

  monkeypatch.setattr(encoder, "shared", lambda *_: program)
  embed, random = SentenceEncoder(folder, batch_tokens=512), np.random.default_rng(0)
  for count in (1, 3, 40, 200):
    lengths = random.integers(45, size=count)
    found = embed([" ".join(random.choice(WORDS[5:], length)) for length in lengths])
    assert found[:, 0].tolist() == np.minimum(lengths + 2, 40).tolist()
  assert shapes == {(32, 16), (4, 16), (16, 32), (2, 32), (12, 40), (1, 40)}


@pytest.mark.parametrize(
  ("config", "message"),
  [
    ({"model_type": "mpnet"}, "model_type='mpnet', but an encoder needs bert or roberta"),
    ({"position_embedding_type": "relative_key"}, "position_embedding_type='relative_key'"),
    ({"hidden_act": "swish"}, "hidden_act='swish'"),
    ({"is_decoder": True}, "is_decoder=True"),
    ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
    ({"num_hidden_layers": 3}, "no tensor encoder.layer.2."),
    ({"intermediate_size": 8}, r"no tensor .* of shape \(16, 8\)"),
  ],
)
def test_other_architectures_are_refused(config, message, folder):
  path = folder / "config.json"
  path.write_text(json.dumps(json.loads(path.read_text()) | config))
  with pytest.raises(UserError, match=message):
    SentenceEncoder(folder)


@pytest.mark.parametrize(
  ("damage", "message"),
  [
    (lambda f: describe(f, modules=("Transformer", "Pooling", "Dense")), "Pooling, Dense. Only"),
    (lambda f: describe(f, {"pooling_mode": "median"}), "pools by 'median'"),
    (
      lambda f: describe(
        f, {"include_prompt": False}, general={"prompts": {"q": "a"}, "default_prompt_name": "q"}
      ),
      "pools without its prompt",
    ),
    (lambda f: (f / "modules.json").write_text("[1]"), "not a list of modules"),
    (lambda f: (f / "config.json").unlink(), "no config.json.*Check mine.encoder"),
    (lambda f: (f / "model.safetensors").unlink(), "no model.safetensors"),
    (lambda f: (f / "tokenizer.json").unlink(), "no tokenizer"),
    (shutil.rmtree, "not a folder or a hub id. Check mine.encoder"),
  ],
)
def test_unusable_files_are_refused(damage, message, folder):
  damage(folder)
  with pytest.raises(UserError, match=message):
    SentenceEncoder(folder, key="mine.encoder")
