"""What the fork server of `tests.subcommands` imports once for all of its processes."""

import gc
import importlib
import os

from wsuic_tf.scripts import command_line

gc.disable()
os.environ |= command_line._QUIET_ENVIRONMENT  # A command sets these before it imports TensorFlow.
for name in ("wsuic_tf.pipeline", "cprc_tf.pipeline", "wsuic_tf.core.data.prepare"):
    importlib.import_module(name)
gc.freeze()
gc.enable()

context = importlib.import_module("tensorflow.python.eager.context").context_safe()
assert not (context and context._initialized), "an import ran an op, so a fork would deadlock"
