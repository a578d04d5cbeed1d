"""The rows of the tables in docs/results.md."""

from collections.abc import Sequence
from typing import NamedTuple


class Variant(NamedTuple):
    """A row: the captions of `stage`, or else of the last, compared with row number `baseline`."""

    name: str
    task: str
    recipe: str
    settings: Sequence[str] = ()
    stage: str | None = None
    baseline: int | None = None


_FULL = "im_caption_full"
_WSUIC = "coco_unpaired", "wsuic"
_PAPER = [
    *("use_imagenet_concepts=false", "use_matching=false", "use_teacher=false"),
    *("use_self_training=false", "im_caption.max_steps=300", "im_caption.lr=0.003"),
    *("w_cider=0", "w_obj=2", "w_adv=0.1", f"{_FULL}.gen_lr=0.0003"),
    *(f"{_FULL}.max_steps=100", f"{_FULL}.save_checkpoint_steps=50"),
]

_CPRC = "coco_few", "cprc"
_LAST_CHECKPOINT = ["use_captions=false"]
_NO_STUDENT = [*_LAST_CHECKPOINT, "use_self_training=false"]
_NO_CONSISTENCY = ["lambda1=0", "lambda2=0"]
_SUPERVISED = [*_NO_STUDENT, *_NO_CONSISTENCY, "prediction_weight=0"]
_LSTM = [
    *("architecture=lstm", "keep_prob=0.8", "feature_keep_prob=0.6"),
    *("warmup.max_steps=400", "cross_entropy.lr=0.0005"),
]

TABLES = {
    "wsuic": [
        Variant("Pseudo captions", *_WSUIC, [*_PAPER, "uno_penalty=0"], "im_caption"),
        Variant("+ Obj", *_WSUIC, [*_PAPER, "uno_penalty=0"], baseline=0),
        Variant("+ Obj + UnO", *_WSUIC, [*_PAPER, "uno_penalty=1"], baseline=1),
        Variant("Matched sentences", *_WSUIC, [], "im_caption", 0),
        Variant("+ Obj + CIDEr-D reward", *_WSUIC, ["uno_penalty=0"], _FULL, 3),
        Variant("+ UnO", *_WSUIC, [], _FULL, 4),
        Variant("+ teacher and student: `wsuic`", *_WSUIC, baseline=5),
    ],
    "cprc": [
        Variant("AoANet", *_CPRC, _SUPERVISED, "warmup"),
        Variant("AoANet+P", *_CPRC, [*_NO_STUDENT, *_NO_CONSISTENCY], baseline=0),
        Variant("+ both consistency losses", *_CPRC, _LAST_CHECKPOINT, "cross_entropy", 1),
        Variant("+ teacher and student: `cprc`", *_CPRC, _LAST_CHECKPOINT, baseline=0),
        Variant("LSTM+P", *_CPRC, [*_NO_STUDENT, *_LSTM, *_NO_CONSISTENCY]),
        Variant("+ both consistency losses", *_CPRC, [*_NO_STUDENT, *_LSTM], baseline=4),
    ],
    "recipes": [
        Variant("`wsuic_dino`", "coco_unpaired", "wsuic_dino"),
        Variant(
            "`wsuic` without ImageNet's words",
            *_WSUIC,
            ["use_imagenet_concepts=false"],
            "im_caption",
        ),
        Variant("`cprc`, 10% undescribed", *_CPRC, [*_LAST_CHECKPOINT, "undescribed_share=0.1"]),
    ],
    "flickr8k": [
        Variant("`wsuic`", "unpaired", "wsuic"),
        Variant("`wsuic_dino`", "unpaired", "wsuic_dino"),
        Variant("`cprc`, warm-up", "few", "cprc", stage="warmup"),
        Variant("`cprc`", "few", "cprc", baseline=2),
        Variant("`supervised`", "paired", "supervised"),
    ],
    "siglip": [
        Variant("COCO, sentences alone", "coco_nophotos", "wsuic_siglip"),
        Variant("COCO, sentences and photos", "coco_nolabels", "wsuic_siglip", baseline=0),
        Variant("COCO, 600 captioned photos", "coco_few", "cprc_siglip"),
        Variant("COCO, those and the sentences", "coco_few_sentences", "cprc_siglip", baseline=1),
        Variant("COCO, the built-in model", "coco_nolabels", "wsuic_builtin"),
        Variant("Flickr8k, disjoint", "disjoint", "wsuic_siglip"),
        Variant("Flickr8k in Chinese", "chinese", "wsuic_siglip"),
        Variant("Aerial", "aerial", "wsuic_siglip"),
    ],
}
