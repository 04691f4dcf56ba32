"""People's files and models through the command line. Nothing here may compile."""

import gzip
import http.server
import json
import pathlib
import pickle
import threading

import huggingface_hub.constants
import jax
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rl_lm.data import rows
from rl_lm.errors import UserError
from rl_lm.main import main
from rl_lm.model.card import ModelCard
from rl_lm.model.weights import save_weights
from rl_lm.rewards import math_correct
from rl_lm.rollout import fitting
from tests.helpers import random_params, tiny_card, tiny_decoder

PAIRS = [["Zoë's 5 * 5?", "025"], ["400, and 600?", "1,000"]]
TABLE = 'question,answer\nZoë\'s 5 * 5?,025\n"400, and 600?","1,000"\n'
LINES = "".join(json.dumps({"question": q, "answer": a}) + "\n" for q, a in PAIRS)
INDEX = "model.safetensors.index.json"


def show(examples):
  """A prompt source that ends the run by showing what it was given."""
  raise UserError(json.dumps([[example.prompt, example.answer] for example in examples]))


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
  """Runs the command line, which must stop before it compiles, and returns what it said."""
  monkeypatch.chdir(tmp_path)
  pathlib.Path("train.jsonl").write_text(LINES)
  jax.random.key(0)  # A process's first key is itself compiled.

  def run(settings):
    settings = {"model.name": "scratch", "data.train": "train.jsonl", **settings}
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    events = []

    def note(event, seconds, **details):
      events.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
      assert main(["--config=grpo", "--workdir=run", *flags]) == 2
    finally:
      jax.monitoring.unregister_event_duration_listener(note)
    assert "/jax/core/compile/backend_compile_duration" not in events
    return capsys.readouterr().err.rpartition("error: ")[2]

  return run


@pytest.fixture
def trained_on(refusal):
  def run(source, **settings):
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    shown = {"data.train": source, "rollout.source": f"{__name__}:show"}
    return json.loads(refusal({**shown, **settings}))

  return run


@pytest.mark.parametrize(
  ("name", "data"),
  [
    ("d.csv", TABLE.replace("\n", "\r\n").encode("utf-8-sig")),
    (
      "d.csv",
      "Quiz;\n;\n QUESTION ;Answer\nZoë's 5 * 5?;025\n\n400, and 600?;1,000".encode("cp1252"),
    ),
    ("d.tsv", "question\tanswer\nZoë's 5 * 5?\t025\n400, and 600?\t1,000\n".encode("utf-16")),
    ("d.json", LINES.encode()),
    ("d.jsonl.gz", gzip.compress(LINES.encode())),
  ],
  ids=["Excel", "European Excel", "Unicode text", "lines in .json", "gzip"],
)
def test_files_are_read_as_they_are(trained_on, name, data):
  pathlib.Path(name).write_bytes(data)
  assert trained_on(name) == PAIRS


def test_the_layouts_that_people_have_can_be_mixed(trained_on):
  chat = [{"role": "user", "content": "3*6?"}]
  for shard in range(2):
    verl = {"prompt": chat, "reward_model": {"style": "rule", "ground_truth": 18}}
    pq.write_table(pa.Table.from_pylist([verl]), f"train-{shard}.parquet")
  gsm8k = {"question": "2*9?", "answer": "2*9=<<2*9=18>>18\n#### 18"}
  math = {"problem": "36/2?", "solution": r"It is $\boxed{\frac{36}{2}}$, not 19."}
  pathlib.Path("gsm8k.jsonl").write_text(json.dumps(gsm8k))
  pathlib.Path("math.json").write_text(json.dumps([math]))
  prompts, golds = zip(*trained_on("train-*.parquet,gsm8k.jsonl,math.json"), strict=True)
  assert prompts == (chat, chat, "2*9?", "36/2?")
  assert all(math_correct("#### 18", gold) and not math_correct("#### 19", gold) for gold in golds)


@pytest.mark.parametrize("gold", [r"\frac{\sqrt{3", "N/A"])
def test_a_broken_gold_is_dropped_only_if_it_is_maths(trained_on, caplog, gold):
  whole = [r"\left\{ 1 \right.", r"Open { and \boxed{2}"]
  pathlib.Path("d.csv").write_text("\nx,".join(["question,answer", *whole, gold]))
  assert [answer for _, answer in trained_on("d.csv")] == whole
  assert "Dropped 1 of 3 rows" in caplog.text and "d.csv:4: the answer" in caplog.text
  assert len(trained_on("d.csv", reward__name="binary", reward__checker="exact")) == 3


def test_a_template_from_the_command_line(trained_on):
  assert trained_on("train.jsonl", data__prompt_field="{question}\nA:")[1][0] == "400, and 600?\nA:"


@pytest.mark.parametrize("measured_at_start", [10, 0])
@pytest.mark.parametrize(
  "limit", [{"rollout__max_prompt_tokens": 13}, {"rollout__max_new_tokens": 4096 - 13}]
)
def test_long_prompts_are_dropped(trained_on, limit, measured_at_start, monkeypatch, caplog):
  monkeypatch.setattr(fitting, "_MEASURED_AT_START", measured_at_start)
  pathlib.Path("d.csv").write_text(f"question,answer\n{'x' * 13},1\n{'x' * 14},2\n")
  assert {answer for _, answer in trained_on("d.csv", **limit)} == {"1"}
  assert "Dropped 1 " in caplog.text and "d.csv:3: longer than 13 tokens" in caplog.text


@pytest.mark.parametrize(
  ("name", "text", "named"),
  [
    ("d.csv", "question,answer\n", "d.csv has no rows"),
    ("d.csv", "question;answer\nHalve 25;12,5\n", "d.csv:2: the answer '12,5' may have a decimal"),
    ("d.jsonl", LINES + '{"a":' + "[" * 10**5, "d.jsonl:3: this row is nested over 64 levels"),
    (
      "d.jsonl",
      LINES + '{"a":"' + "x" * rows.MAX_ROW_SIZE,
      "d.jsonl:3: this row is over the limit",
    ),
  ],
  ids=["empty", "ambiguous", "deep", "large"],
)
@pytest.mark.parametrize("key", ["data.train", "data.eval"])
def test_bad_files_are_refused(refusal, key, name, text, named):
  pathlib.Path(name).write_text(text)
  assert refusal({key: name}).startswith(named)


def test_misspelt_names_suggest_the_nearest(refusal):
  assert "Did you mean 'data.answer_field'?" in refusal({"data.anwser_field": "x"})
  assert "Did you mean 'question'?" in refusal({"data.prompt_field": "qestion"})


@pytest.fixture
def model(tmp_path):
  """A sound model, in shards."""
  folder = tmp_path / "model"
  tiny_card().save(folder)
  save_weights(folder, random_params(tiny_decoder(num_key_value_heads=4)), shard_bytes=2**16)
  return folder


def edit(path, **changes):
  path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.mark.parametrize("kept", [0, 20, -1, None])
def test_a_truncated_or_missing_shard_is_refused(refusal, model, kept):
  last = max(model.glob("*.safetensors"))
  if kept is None:
    last.unlink()
  else:
    last.write_bytes(last.read_bytes()[:kept])
  assert f"{last} is missing or damaged" in refusal({"model.name": model})


@pytest.mark.parametrize(
  ("file", "text", "named"),
  [
    ("config.json", "[]", "does not hold a JSON object"),
    ("config.json", '{"model_ty', "cannot be read as JSON"),
    ("generation_config.json", '{"eos_token_id": "</s>"}', "eos_token_id is '</s>'"),
    ("tokenizer.json", "{", "Cannot load the tokenizer"),
    (INDEX, "{}", "has no weight_map"),
    (INDEX, '{"weight_map": {"a": "../other.safetensors"}}', "in its own folder"),
    (INDEX, '{"weight_map": {"a": "/other.safetensors"}}', "in its own folder"),
    (INDEX, '{"weight_map": {"a": "pytorch_model.bin"}}', "only .safetensors"),
  ],
)
def test_a_damaged_model_file_is_named(refusal, model, file, text, named):
  (model / file).write_text(text)
  assert named in refusal({"model.name": model})


def test_another_models_tokenizer_is_refused(refusal, model):
  edit(model / "config.json", vocab_size=100)
  assert "has 256 tokens, but the model has 100" in refusal({"model.name": model})


class LeavesAMark:
  def __reduce__(self):
    return open, ("mark", "w")


def test_nothing_in_a_model_is_unpickled_or_run(refusal, model, caplog):
  (model / INDEX).unlink()
  for name in ("pytorch_model.bin", "training_args.bin", "tokenizer.model"):
    (model / name).write_bytes(pickle.dumps(LeavesAMark()))
  (model / "own.py").write_text("open('mark', 'w')")
  edit(model / "config.json", auto_map={"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"})
  edit(model / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.T", "own.T"]})
  assert "Pickled .bin weights are never loaded" in refusal({"model.name": model})
  assert "code of its own, which is not run" in caplog.text
  assert "auto_map" not in ModelCard.load(model).config

  (model / "chat_template.jinja").write_text(
    "{{ cycler.__init__.__globals__.__builtins__.open('mark', 'w') }}"
  )
  assert "unsafe" in refusal({"model.name": model})
  assert not pathlib.Path("mark").exists()


def test_a_chat_template_cannot_name_a_file_to_write(refusal, model):
  templates = [{"name": name, "template": "x"} for name in ("default", "../../../mark")]
  edit(model / "tokenizer_config.json", chat_template=templates)
  assert "which is a path" in refusal({"model.name": model})


class Hub(http.server.BaseHTTPRequestHandler):
  """Lists the files of org/gated but gives none out, and knows no other model."""

  def do_GET(self):
    self.server.seen.append(f"{self.path} {self.headers['User-Agent']}")
    file = {
      "type": "file",
      "path": "config.json",
      "rfilename": "config.json",
      "size": 2,
      "oid": "0",
    }
    gated, body = "org/gated" in self.path, b""
    if gated and self.path.startswith("/api/"):
      info = {"id": "org/gated", "sha": "0" * 40, "siblings": [file]}
      body = json.dumps([file] if "/tree/" in self.path else info).encode()
    self.send_response(200 if body else 401)
    if not body:
      self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
    self.send_header("Content-Length", str(len(body)))
    self.end_headers()
    self.wfile.write(body)

  do_HEAD = do_GET

  def log_message(self, *args):
    pass


@pytest.mark.parametrize(
  ("name", "named"),
  [
    ("org/gated", "is gated. Ask for access"),
    ("org/absent", "the Hugging Face hub does not know it"),
    ("./models/absent", "is not a folder or a hub id"),
    ("train.jsonl", "is a file"),
  ],
)
def test_a_missing_or_gated_model(refusal, name, named, tmp_path, monkeypatch):
  with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
    server.seen = []
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    settings = {
      "ENDPOINT": endpoint,
      "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
      "HF_HUB_CACHE": str(tmp_path / "cache"),
      "HF_HUB_OFFLINE": False,
      "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
      "HF_HUB_DISABLE_TELEMETRY": False,
    }
    for key, value in settings.items():
      monkeypatch.setattr(huggingface_hub.constants, key, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    try:
      assert named in refusal({"model.name": name})
    finally:
      server.shutdown()
  # With its telemetry on, the library reports what is installed and which tool is running it.
  assert not [request for request in server.seen if "torch/" in request or "agent" in request]
