"""What each of two processes runs for test_loading.py. It reports what it saw as JSON."""

import collections
import json
import pickle
import sys
from pathlib import Path

import jax

HOST, ADDRESS, FOLDER = int(sys.argv[1]), f"127.0.0.1:{sys.argv[2]}", Path(sys.argv[3])
jax.distributed.initialize(
  ADDRESS, 2, HOST, cluster_detection_method="deactivate", coordinator_bind_address=ADDRESS
)

from rl_lm.errors import UserError  # noqa: E402
from rl_lm.mesh import abstract_weights, make_mesh  # noqa: E402
from rl_lm.model.tensor_files import Stored  # noqa: E402
from rl_lm.model.weights import load_weights, save_weights  # noqa: E402

values_read, read = collections.Counter(), Stored.read


def counted(self, spans):
  values_read[self.name] += (part := read(self, spans)).size
  return part


Stored.read = counted
abstract = abstract_weights(make_mesh(fsdp=2), pickle.loads((FOLDER / "shapes").read_bytes()))
params = load_weights(FOLDER / "sound", abstract)
seen = {"read": dict(values_read)}
try:
  load_weights(FOLDER / "with_nan", abstract)
except UserError as error:
  seen["refusal"] = str(error)
try:  # The second host would hang, or gather the wrong tensors, if the first just gave up.
  save_weights(FOLDER / "shapes" if HOST == 0 else None, params)
except OSError:
  seen["could_not_write"] = True
save_weights(FOLDER / "out" if HOST == 0 else None, params)
(FOLDER / f"seen{HOST}.json").write_text(json.dumps(seen))
