"""What traced code must know about XLA."""

import tensorflow as tf


def is_compiling() -> bool:
    """True while tracing under `jit_compile=True`, where no shape may depend on tensor values."""
    return tf.__internal__.get_enclosing_xla_context() is not None
