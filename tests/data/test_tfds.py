import contextlib
import io
import json
import re
import socket
import types

import numpy as np
import pytest
import tensorflow_datasets as tfds
from tensorflow_datasets.core.download import downloader
from tensorflow_datasets.core.utils import gcs_utils

from rl_lm.data import read_examples
from rl_lm.errors import UserError


class TinySums(tfds.core.GeneratorBasedBuilder):
  VERSION = tfds.core.Version("1.0.0")
  BUILDER_CONFIGS = (tfds.core.BuilderConfig(name="one"), tfds.core.BuilderConfig(name="ten"))

  def _info(self):
    features = {
      "question": tfds.features.Text(),
      "answer": np.int64,
      "extra": {"words": tfds.features.Sequence(tfds.features.Text()), "raw": np.str_},
    }
    return tfds.core.DatasetInfo(
      builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
    )

  def _split_generators(self, dl_manager):
    return {"train": self._generate_examples()}

  def _generate_examples(self):
    step = {"one": 1, "ten": 10}[self.builder_config.name]
    for n in range(4):
      extra = {"words": ["é", "b"], "raw": b"\xff"}
      yield n, {"question": f"{n}+{step}?", "answer": n + step, "extra": extra}


class TinyDownload(tfds.core.GeneratorBasedBuilder):
  VERSION = tfds.core.Version("1.0.0")

  def _info(self):
    features = {"question": tfds.features.Text(), "answer": tfds.features.Text()}
    return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

  def _split_generators(self, dl_manager):
    return {"test": self._generate_examples(dl_manager.download("https://data.invalid/a.json"))}

  def _generate_examples(self, path):
    yield 0, json.loads(path.read_text())


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
  """Stops and fails any test that reaches for the bucket or the network."""

  def forbidden(*args, **kwargs):
    pytest.fail(f"TFDS reached for the network: {args}")

  monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
  monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", True)
  monkeypatch.setattr(gcs_utils, "exists", forbidden)
  monkeypatch.setattr(tfds.core.community, "community_register", forbidden)
  monkeypatch.setattr(socket, "getaddrinfo", forbidden)
  monkeypatch.setattr(socket.socket, "connect", forbidden)


def test_a_prepared_data_set_is_read_as_plain_values(tmp_path, monkeypatch):
  TinySums(config="ten", data_dir=tmp_path, file_format="array_record").download_and_prepare()
  monkeypatch.setattr(TinySums, "_split_generators", lambda *_: pytest.fail("prepared again"))
  first, second = read_examples("tfds:tiny_sums/ten/train[1:3]")
  assert (first.id, first.prompt, first.answer) == (
    "tfds:tiny_sums/ten/train[1:3]:1",
    "1+10?",
    "11",
  )
  extra = {"words": ["é", "b"], "raw": b"\xff"}
  assert second.fields == {"question": "2+10?", "answer": 12, "extra": extra}
  assert type(second.fields["answer"]) is int


def test_a_prepared_data_set_needs_no_builder_class(tmp_path):
  read_examples("tfds:tiny_sums/train")
  (tmp_path / "tiny_sums").rename(tmp_path / "copied")
  for info in tmp_path.glob("copied/one/1.0.0/dataset_info.json"):
    info.write_text(info.read_text().replace("tiny_sums", "copied"))
  for shard in tmp_path.glob("copied/one/1.0.0/tiny_sums-*"):
    shard.rename(shard.with_name(shard.name.replace("tiny_sums", "copied")))
  assert [example.answer for example in read_examples("tfds:copied/train")] == list("1234")


def test_the_bucket_is_off_whatever_the_default(monkeypatch):
  monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", False)
  assert len(read_examples("tfds:tiny_sums/train")) == 4
  assert gcs_utils._is_gcs_disabled is False
  with pytest.raises(UserError, match="community datasets are disabled"):
    read_examples("tfds:someone:sums/train")


def test_an_unprepared_data_set_is_downloaded_once(tmp_path, monkeypatch):
  fetched = []

  def serve(url, **kwargs):
    fetched.append(url)
    body = io.BytesIO(b'{"question": "5*5?", "answer": "025"}')
    return contextlib.nullcontext((types.SimpleNamespace(url=url, headers={}), body))

  monkeypatch.setattr(downloader, "_open_url", serve)
  for _ in range(2):
    assert [example.answer for example in read_examples("tfds:tiny_download/test")] == ["025"]
  assert fetched == ["https://data.invalid/a.json"]
  assert list(tmp_path.glob("tiny_download/1.0.0/*.array_record*"))


@pytest.mark.parametrize(
  ("error", "fix"),
  [
    (ConnectionError("no route"), "Check the network"),
    (ModuleNotFoundError("No module named 'tensorflow'"), "Install the missing package"),
  ],
)
def test_a_failure_to_prepare(monkeypatch, error, fix):
  def fail(url, **kwargs):
    raise error

  monkeypatch.setattr(downloader, "_open_url", fail)
  with pytest.raises(UserError, match=f"tfds:tiny_download/test: .*{error}\n{fix}"):
    read_examples("tfds:tiny_download/test")


@pytest.mark.parametrize("name", ["tiny_sums", "tiny_sums:1.0.0"])
@pytest.mark.parametrize("file_format", ["tfrecord", "parquet"])
def test_other_file_formats_are_refused(tmp_path, name, file_format):
  read_examples("tfds:tiny_sums/train")
  info = tmp_path / "tiny_sums/one/1.0.0/dataset_info.json"
  info.write_text(info.read_text().replace("array_record", file_format))
  with pytest.raises(UserError, match="Set TFDS_DATA_DIR to another folder"):
    read_examples(f"tfds:{name}/train")


@pytest.mark.parametrize(
  ("source", "message"),
  [
    ("tfds:tiny_sums", "write it as tfds:NAME/SPLIT"),
    ("tfds:gsm8/train", "Did you mean 'gsm8k'?"),
    ("tfds:zzzzzzzz/train", "is neither in the TFDS catalog nor prepared in"),
    ("tfds:tiny_sums/dev", "Unknown split 'dev'. Should be one of ['train']"),
    ("tfds:tiny_sums/two/train", "BuilderConfig two not found"),
    ("tfds:tiny_sums/train[a]", "SPLIT may be a slice such as train[:100]"),
  ],
)
def test_mistakes_are_explained(source, message):
  with pytest.raises(UserError, match=re.escape(message)):
    read_examples(source)
