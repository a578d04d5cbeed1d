"""The captioner class of each value of the setting `architecture`."""

from wsuic_tf.core.captioners.additive import Att2in, UpDown
from wsuic_tf.core.captioners.aoanet import AoANet
from wsuic_tf.core.captioners.base import Captioner
from wsuic_tf.core.captioners.lstm import LstmCaptioner
from wsuic_tf.core.captioners.transformer import TransformerCaptioner

ARCHITECTURES: dict[str, type[Captioner]] = {
    "lstm": LstmCaptioner,
    "att2in": Att2in,
    "updown": UpDown,
    "aoanet": AoANet,
    "transformer": TransformerCaptioner,
}
