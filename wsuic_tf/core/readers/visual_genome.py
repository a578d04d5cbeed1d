"""Maps Visual Genome images to the COCO images that they are copies of."""

from pathlib import Path

from wsuic_tf.core.readers.image_names import ImageKey, parse_integer
from wsuic_tf.core.readers.json_files import read_json_objects

IMAGE_DATA_FILE = "image_data.json"


def read_coco_ids(path: Path) -> dict[ImageKey, int]:
    """Returns the `coco_id` of each image in `image_data.json` that has one.

    The keys are Visual Genome's ids, which `ImageMatcher` matches to files such as `2.jpg`.
    Label records with a `coco_id` field of their own carry it as `ImageKey.coco_id`.
    """
    return {
        ImageKey.from_references(record.get("image_id", record.get("id"))): coco_id
        for record in read_json_objects(path.expanduser(), "item")
        if (coco_id := parse_integer(record.get("coco_id"))) is not None
    }
