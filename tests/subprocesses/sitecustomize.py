"""Python runs this at the start of each process that a test starts."""

import atexit
import gc
import sys

# As for most users. transformers and tensorboardX spend seconds importing it if they find it.
sys.modules["torch"] = None
gc.set_threshold(100_000)
atexit.register(gc.freeze)  # Or Python would search them all for cycles as it ends.
