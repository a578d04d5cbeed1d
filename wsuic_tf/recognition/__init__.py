"""Inference for objects, instances and relations."""

from wsuic_tf.recognition.recogniser import Recogniser

__all__ = ["Recogniser"]
