"""Compares our sentence encoder with the package sentence-transformers, which must be installed.

python -m benchmarks.encoder_agreement FILE COLUMN MODEL ...
"""

import sys
from collections.abc import Sequence

import numpy as np
from sentence_transformers import SentenceTransformer

from rl_lm.data import read_examples
from rl_lm.model.encoder import SentenceEncoder

_ODD = ("", "  Hello WORLD \n", "naïve café 🙂 [SEP] <s>", "我不知道。", "Grüße, ¿qué tal?")


def main(source: str, column: str, models: Sequence[str]) -> None:
  examples = read_examples(source, prompt_field=column, require_answer=False)[:12]
  texts = [*(str(example.prompt) for example in examples), *_ODD]
  for name in models:
    ours, theirs = (
      SentenceEncoder(name)(texts),
      SentenceTransformer(name).encode(texts, batch_size=4),
    )
    print(f"{name}: {len(texts)} texts, largest difference {np.abs(ours - theirs).max():.1e}")


if __name__ == "__main__":
  main(sys.argv[1], sys.argv[2], sys.argv[3:])
