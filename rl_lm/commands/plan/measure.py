"""Compiles a program, and adds up what a chip holds while it runs."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax

from rl_lm.commands.plan.gathers import find_gathers
from rl_lm.programs import Program, arrays_in, device_bytes
from rl_lm.training.run import Run
from rl_lm.types import PyTree

_MOST_AT_ONCE = 4
_KERNELS = {"splash": "splash_mha", "cuDNN": "cudnn$fmha"}
_UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


@dataclasses.dataclass(frozen=True)
class Measured:
  """A program's needs on each chip.

  Attributes:
    program: Which.
    held: The bytes that lie there before it starts.
    total: Those, with its results, temporaries and code.
    compiled: False if the compiler gave up for lack of memory. It still says how much it wanted.
    kernel: The fused attention kernel that it calls, if any.
    gathers: What it gathers that should stay in shards.
  """

  program: Program
  held: int
  total: int
  compiled: bool = True
  kernel: str = ""
  gathers: Sequence[str] = ()

  @property
  def parts(self) -> Mapping[str, PyTree]:
    """What is held, with each array under the first name that has it."""
    seen: set[int] = set()
    parts = {}
    for name, tree in self.program.held.items():
      parts[name] = [x for x in arrays_in(tree) if id(x) not in seen]
      seen |= set(map(id, parts[name]))
    return parts


def measure_all(programs: Sequence[Program], run: Run) -> Iterator[Measured]:
  """Yields the results in order. Several compile at once, as a large one takes minutes."""
  pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_AT_ONCE))
  try:
    yield from pool.map(lambda program: measure(program, run), programs)
  finally:
    pool.shutdown(wait=False, cancel_futures=True)


def measure(program: Program, run: Run) -> Measured:
  """Takes the compiler's figure, and adds what the compiler does not know is there."""
  held = device_bytes([list(program.held.values()), program.arguments])
  arguments = device_bytes(program.arguments)
  lowered = program.function.lower(*program.arguments)
  try:
    compiled = lowered.compile()
  except jax.errors.JaxRuntimeError as error:
    if (wanted := wanted_bytes(str(error), arguments)) is None:
      raise
    return Measured(program, held, held + wanted, compiled=False)
  memory, text = compiled.memory_analysis(), compiled.as_text()
  # The compiler's count of the arguments has their padding, but lacks any that go unused.
  held += max(memory.argument_size_in_bytes - arguments, 0)
  results = memory.output_size_in_bytes - memory.alias_size_in_bytes
  total = held + results + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
  kernel = next((name for name, call in _KERNELS.items() if call in text), "")
  gathers = find_gathers(text, program, run.decoder.arch)
  return Measured(program, held, total, True, kernel, gathers)


def wanted_bytes(message: str, arguments: int) -> int | None:
  """Reads from the TPU compiler's refusal how much a program needs beside its arguments."""
  if match := re.search(r"HLO temporaries \(([\d.]+)([BKMGT])\)", message):
    return int(float(match[1]) * _UNITS[match[2]])
  if match := re.search(r"Used ([\d.]+)([BKMGT]) of [\d.]+[BKMGT] hbm", message):
    return max(int(float(match[1]) * _UNITS[match[2]]) - arguments, 0)
  return None
