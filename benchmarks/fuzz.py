"""Fuzzes the data readers, the answer parsers or the reader of a model's config with atheris.

    pip install atheris
    python -m benchmarks.fuzz data -max_total_time=300

The targets are `data`, `answers`, `worker` and `config`; other flags are libFuzzer's. A `UserError`
is a fine outcome. Any other exception, a broken invariant or a stall is a fault.
"""

import contextlib
import gzip
import io
import json
import logging
import sys
import tempfile
from pathlib import Path
from unittest import mock

import atheris
import pyarrow
import pyarrow.parquet

with atheris.instrument_imports(include=["rl_lm"]):
  from rl_lm.data import read_examples, streams
  from rl_lm.errors import UserError
  from rl_lm.model.architecture import read_architecture
  from rl_lm.rewards import checkers, maths, notation, outcomes

_FOLDER = tempfile.TemporaryDirectory()
_EXTENSIONS = ("jsonl", "csv", "tsv", "parquet")
_CHAT = {"prompt": [{"role": "user", "content": "é?"}], "reward_model": {"ground_truth": 1.5}}


def _read(path: Path, prompt_field: str) -> object:
  try:
    examples = list(read_examples(path, prompt_field=prompt_field))
  except UserError:
    return None
  for example in examples:
    assert example.prompt and example.answer and example.answer.strip()
    json.dumps([example.prompt, example.answer], ensure_ascii=False, default=str).encode()
  return repr(examples)


def fuzz_data(data: bytes) -> None:
  """The first byte picks the format. Where JSON is cut into pieces must not matter."""
  choice, content = data[0] if data else 0, data[1:]
  path = Path(_FOLDER.name) / f"data.{_EXTENSIONS[choice % 4]}"
  path.write_bytes(content)
  prompt_field = "{question} {options}" if choice & 4 else ""
  whole = _read(path, prompt_field)
  if path.suffix == ".jsonl" and content.isascii():
    with mock.patch.object(streams, "_CHUNK_BYTES", 32 + choice // 8):
      assert _read(path, prompt_field) == whole


def fuzz_answers(data: bytes) -> None:
  """Leaves out the maths worker, which is a hundred times slower than the rest."""
  with mock.patch.object(maths._VERIFIER, "verify", lambda answer, gold: None):
    fuzz_worker(data)


def fuzz_worker(data: bytes) -> None:
  """Reads the bytes as `answer|gold`. No text may break the worker."""
  text, _, gold = data.decode(errors="replace").partition("|")
  for read in outcomes.ANSWER_FORMATS.values():
    assert read(text)
  if number := notation.plain_number(text):
    assert notation.plain_number(number) in (number, None)
  for check in checkers.CHECKERS.values():
    with contextlib.suppress(UserError):
      assert check(text, gold) in (True, False, None)
  with contextlib.suppress(UserError):
    assert maths.gold_answer(gold).strip()


def fuzz_config(data: bytes) -> None:
  """Reads the bytes as `config.json`."""
  try:
    config = json.loads(data)
  except (ValueError, RecursionError):
    return
  if isinstance(config, dict):
    with contextlib.suppress(UserError):
      arch = read_architecture(config)
      hash(arch)  # It is a static argument of compiled functions.
      assert len(arch.windows) == arch.layers and 2 * len(arch.rope.frequencies) == arch.head_dim


def _seeds(target: str) -> list[bytes]:
  if target in ("answers", "worker"):
    texts = [
      r"<think>a</think><answer>\boxed{\frac{1}{2}}</answer>|so \fbox{0.5}",
      "I don't know.\n#### -$1,000.|x\nA: 1.5E+03",
      "Ava is a knight. The answer is (B).|Ava is a knave",
      r"It is $\frac{1}{2^{99}} \cdot \pi$.|(1, 10^{-9}]",
      r"\boxed 52_{8} √2 ½|\text{(B)}",
    ]
    return [text.encode() for text in texts]
  if target == "config":
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings")
    config = {"model_type": "qwen2", "num_hidden_layers": 1, "num_attention_heads": 2}
    config |= {**dict.fromkeys(sizes, 8), "use_sliding_window": 1, "layer_types": ["a"]}
    scalings = [
      {"type": "yarn", "factor": 4, "beta_fast": 32, "mscale": 1, "mscale_all_dim": 1},
      {"type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4},
    ]
    return [json.dumps({**config, "rope_scaling": scaling}).encode() for scaling in scalings]
  pyarrow.parquet.write_table(pyarrow.Table.from_pylist([_CHAT]), parquet := io.BytesIO())
  table = 'Title\nQuestion;answer;options\n"a\n""b""";1,000;\n"[{\'role\': \'user\'}]";é;x\n'
  return [
    b"\0" + f"{json.dumps(_CHAT)}\n{json.dumps(_CHAT)}".encode(),
    b'\4[{"question": "\\ud83d\\ude00", "options": {"A": [1]}, "answer": -1.50e3}]',
    b'\0{"data": [{"prompt": [{"role": "user", "content": [{"text": "a"}]}], "answer": true}]}',
    b'\0{"question": {"0": "a"}, "answer": {"0": 2.0}}',
    b"\0" + gzip.compress(json.dumps(_CHAT).encode()),
    b"\1" + table.encode("cp1252"),
    b"\2" + table.replace(";", "\t").encode("utf-16"),
    b"\3" + parquet.getvalue(),
  ]


def main() -> None:
  target, *flags = sys.argv[1:]
  fuzz = {"data": fuzz_data, "answers": fuzz_answers, "worker": fuzz_worker, "config": fuzz_config}
  logging.disable()
  (corpus := Path(_FOLDER.name) / "corpus").mkdir()
  for number, seed in enumerate(_seeds(target)):
    (corpus / str(number)).write_bytes(seed)
  atheris.Setup([sys.argv[0], str(corpus), *flags], fuzz[target])
  atheris.Fuzz()


if __name__ == "__main__":
  main()
