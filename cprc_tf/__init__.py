"""CPRC: image captioning from a few described images and many plain ones.

`cprc_tf.train` trains; preparing, captioning, evaluating and exporting are `wsuic_tf`'s.
"""

from typing import Any

__all__ = ["train"]


def __getattr__(name: str) -> Any:
    if name != "train":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from cprc_tf.pipeline import train  # At first use, so that `--help` needs no TensorFlow.

    return train
