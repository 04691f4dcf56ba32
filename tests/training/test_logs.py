import json

import pytest

from rl_lm.training.events import read_events
from rl_lm.training.logs import Logs


def write(folder, start, stop):
  logs = Logs(folder, folder / "board", start)
  for step in range(start + 1, stop + 1):
    logs.write(step, {"reward": step / 2}, [{"completion": "a\nb"}] * 2)


def steps(path):
  return [json.loads(line)["step"] for line in path.read_text().splitlines()]


@pytest.mark.parametrize("tail", [b"", b'{"step": 2', b'{"step": 2}', b"\0" * 99])
def test_a_resume_drops_later_steps_and_torn_ends(tmp_path, tail):
  write(tmp_path, 0, 4)
  for path in [*tmp_path.glob("*.jsonl"), *tmp_path.glob("board/*")]:
    path.write_bytes(path.read_bytes() + tail)
  write(tmp_path, 2, 3)
  assert steps(tmp_path / "metrics.jsonl") == [1, 2, 3]
  assert steps(tmp_path / "samples.jsonl") == [1, 1, 2, 2, 3, 3]
  events = [event for path in sorted(tmp_path.glob("board/*")) for event, _ in read_events(path)]
  values = [(event.step, value.simple_value) for event in events for value in event.summary.value]
  assert values == [(1, 0.5), (2, 1), (3, 1.5)]


def test_events_are_framed_as_tensorboardx_frames_them(tmp_path):
  from tensorboardX import RecordWriter

  write(tmp_path, 0, 2)
  (ours,), theirs = tmp_path.glob("board/*"), RecordWriter(str(tmp_path / "theirs"))
  for event, _ in read_events(ours):
    theirs.write(event.SerializeToString())
  theirs.close()
  assert ours.read_bytes() == (tmp_path / "theirs").read_bytes()


def test_lost_lines_bring_a_warning(tmp_path, caplog):
  write(tmp_path, 0, 1)
  write(tmp_path, 3, 4)
  assert "lost its lines of steps 2 to 3" in caplog.text
