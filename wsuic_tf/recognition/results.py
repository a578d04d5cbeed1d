"""The objects, instances and relations of one image, as JSON and as overlays."""

import dataclasses
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from wsuic_tf.core.pixels.decoding import decode_upright
from wsuic_tf.object_recognition.instances import Instance
from wsuic_tf.object_recognition.overlays import draw_cam_overlay, draw_instance_overlay
from wsuic_tf.relation_recognition.inference import Relation

_OVERLAY_SIDE = 448


@dataclasses.dataclass(frozen=True)
class Recognition:
    """What one image shows. `cams` and `instances` are empty unless the job `can_localize`."""

    image: bytes
    """JPEG or PNG."""
    size: tuple[int, int]
    """The height and width of the upright image."""
    objects: dict[str, float]
    """The recognised classes and their probabilities, in descending order."""
    cams: np.ndarray
    """float32 [objects, h, w]."""
    instances: list[tuple[str, Instance]]
    """Each with the name of its class."""
    relations: list[Relation]

    def to_json(self) -> dict[str, Any]:
        """Boxes and run-length masks are COCO's, in the pixels of the upright image."""
        height, width = self.size
        return {
            "width": width,
            "height": height,
            "objects": [{"name": name, "score": round(p, 4)} for name, p in self.objects.items()],
            "instances": [
                {"name": name, "score": round(score, 4), **_encode_mask(mask, height, width)}
                for name, (_, score, mask) in self.instances
            ],
            "relations": [
                relation._asdict() | {"score": round(relation.score, 4)}
                for relation in self.relations
            ],
        }

    def draw_overlays(self, longest_side: int = _OVERLAY_SIDE) -> tuple[Image.Image, Image.Image]:
        """The image with its activation maps, and with its instances and relations."""
        image = Image.fromarray(decode_upright(self.image, longest_side).numpy())
        names = [name for name, _ in self.instances]

        def format_relation(relation: Relation) -> str:
            subject, target = ("" if index is None else names[index] for index in relation[2:])
            return f"{subject} {relation.name} {target}".strip() + f" {relation.score:.2f}"

        edges = [(format_relation(each), each.subject, each.object) for each in self.relations]
        masks = [instance.mask for _, instance in self.instances]
        object_labels = [f"{name} {p:.2f}" for name, p in self.objects.items()]
        instance_labels = [f"{name} {instance.score:.2f}" for name, instance in self.instances]
        return (
            draw_cam_overlay(image, self.cams, object_labels),
            draw_instance_overlay(image, masks, instance_labels, edges),
        )


def _encode_mask(mask: np.ndarray, height: int, width: int) -> dict[str, Any]:
    coverage = Image.fromarray(mask.astype(np.uint8) * 255)
    resized = np.asarray(coverage.resize((width, height), Image.Resampling.BILINEAR)) > 127
    run_lengths = coco_mask.encode(np.asfortranarray(resized))
    return {
        "bbox": coco_mask.toBbox(run_lengths).astype(int).tolist(),
        "segmentation": {"size": [height, width], "counts": run_lengths["counts"].decode()},
    }
