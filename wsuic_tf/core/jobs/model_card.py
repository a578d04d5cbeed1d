"""A model directory's README.md, in the format of a Hugging Face model card.

The last line holds a checksum of the rest. A card that no longer matches it is the user's.
"""

import os
from collections.abc import Mapping
from pathlib import Path

import yaml

from wsuic_tf.core.io.files import compute_fingerprint, write_text
from wsuic_tf.core.io.versions import read_versioned_json
from wsuic_tf.core.jobs.job_files import MODEL_FILE
from wsuic_tf.core.metrics.scores import format_table

CARD_FILE = "README.md"
ENCODER_DIRECTORY = "encoder"

_TEMPLATE = """\
---
{front_matter}---

# Image captioner

Trained with wsuic-tf. Replace `USER/REPO` with this repository's name, or give its directory.

```sh
wsuic caption --model=hf://USER/REPO photos/
```

| Part | Value |
|---|---|
| Captioner | `{architecture}`, width {mem_dim} |
| Encoder | {encoder} |
| Decoding | Beam size {beam_size}, up to {max_caption_length} tokens |
{scores}
## Limits

The model uses only the words of its training text, which `vocabulary.txt` lists, and reproduces
that text's biases. It can name things that are not in the image, and it describes an image that is
unlike its training data in the terms of that data.

{sentences}"""
_SENTENCES_TEMPLATE = """\
**`memory.safetensors` holds {} sentences of the training text, which anyone with this model can
read.**

"""
_SCORES_TEMPLATE = """
## Scores

On the training run's own validation images, which may also have selected the checkpoint:

```text
{}
```
"""


def write_model_card(directory: Path, scores: Mapping[str, float] | None = None) -> None:
    """Describes the model in `directory`, unless the user has a card there. Names no path."""
    path = directory / CARD_FILE
    if is_user_card(path):
        return
    metadata = read_versioned_json(directory / MODEL_FILE, "model")
    front_matter = {"library_name": "wsuic-tf", "pipeline_tag": "image-to-text"}
    if not metadata["encoder"]:
        encoder = f"None: the model reads region features of {metadata['feature_dim']} values"
    elif (directory / ENCODER_DIRECTORY).is_dir():
        encoder = f"The checkpoint in `{ENCODER_DIRECTORY}/`"
    else:
        front_matter["base_model"] = metadata["encoder"]["name"]
        encoder = f"`{metadata['encoder']['name']}`, which has its own licence"
    sentence_count = metadata.get("corpus_sentences")
    body = _TEMPLATE.format_map(
        metadata["captioner"]
        | metadata["decoding"]
        | {
            "front_matter": yaml.safe_dump(front_matter),
            "encoder": encoder,
            "sentences": _SENTENCES_TEMPLATE.format(sentence_count) if sentence_count else "",
            "scores": _SCORES_TEMPLATE.format(format_table({"model": scores})) if scores else "",
        }
    )
    write_text(path, body + _format_checksum_line(body))


def is_user_card(path: Path) -> bool:
    """Whether something is at `path` that `write_model_card` did not write as it is."""
    if not path.is_file():
        return os.path.lexists(path)
    *lines, last_line = path.read_text("utf-8", "replace").splitlines(keepends=True) or [""]
    return last_line != _format_checksum_line("".join(lines))


def _format_checksum_line(body: str) -> str:
    return f"<!-- wsuic-tf model card {compute_fingerprint(body)} -->\n"
