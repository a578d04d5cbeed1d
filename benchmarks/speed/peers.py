"""The peers' side of each comparison. It runs in their interpreter, and never imports ours."""

import argparse
import collections
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.speed import work

TUNED = sys.argv[3] == "tuned"
_HAS_GPU = torch.cuda.is_available()
_DEVICE = "cuda" if _HAS_GPU else "cpu"
_BFLOAT16 = TUNED and (_HAS_GPU or torch.cpu._is_avx512_bf16_supported())
_CONFIGS = {"aoanet": "aoa.yml", "lstm": "fc.yml", "transformer": "transformer/transformer.yml"}


def _use_precision() -> torch.autocast:
    return torch.autocast(_DEVICE, torch.bfloat16, enabled=_BFLOAT16)


def _create_captioner(architecture: str) -> tuple[torch.nn.Module, argparse.Namespace]:
    """ImageCaptioning.pytorch's `aoa`, `newfc` or `transformer`, as it configures them."""
    from captioning import models
    from captioning.utils import opts

    toolkit = Path(models.__file__).parents[2]
    sys.argv = ["train", "--cfg", str(toolkit / "configs" / _CONFIGS[architecture])]
    options = opts.parse_opt()
    options.vocab = {str(number): f"word{number}" for number in range(1, work.WORDS)}
    options.vocab_size, options.seq_length = work.WORDS - 1, work.LENGTH
    options.max_length, options.train_sample_n = work.LENGTH, work.CAPTIONS
    model = models.setup(options)
    output = model.model.generator.proj if architecture == "transformer" else model.logit
    output.bias.data[0] = -100  # It never ends a caption early.
    return model.to(_DEVICE), options


def _build_step(architecture: str, self_critical: bool) -> work.Run:
    from captioning.modules.loss_wrapper import LossWrapper
    from captioning.utils import rewards

    model, options = _create_captioner(architecture)
    if self_critical:
        rewards.CiderD_scorer = rewards.CiderD(df="corpus")
        scorer = rewards.CiderD_scorer.cider_scorer  # As if it had loaded stored frequencies.
        scorer.df_mode, scorer.ref_len = "stored", np.log(work.IMAGES)
        scorer.document_frequency = collections.defaultdict(float)
    wrapper = LossWrapper(model, options)
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=TUNED or None)
    grid, references = torch.from_numpy(work.create_regions()), work.create_captions()
    labels = torch.from_numpy(np.pad(references, [(0, 0), (0, 0), (1, 1)]))
    masks = (torch.arange(work.LENGTH + 2) < (labels > 0).sum(-1, keepdim=True) + 2).float()

    def run_step() -> float:
        inputs = [tensor.to(_DEVICE) for tensor in (grid.mean(1), grid, labels, masks)]
        batch = *inputs, None, references, torch.arange(work.IMAGES)
        optimizer.zero_grad()
        with _use_precision():
            loss = wrapper(*batch, self_critical, False, False)["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.1)
        optimizer.step()
        return loss.item()  # Waits for a GPU.

    return run_step


def build_beam_search(arguments: work.WorkerArguments) -> work.Run:
    model = _create_captioner(arguments.subject)[0].eval()
    grid = torch.from_numpy(work.create_regions()).to(_DEVICE)

    def search_beams() -> object:
        with torch.no_grad(), _use_precision():
            options = {"beam_size": work.BEAM, "sample_n": 1}
            return model(grid.mean(1), grid, None, opt=options, mode="sample")[0].cpu()

    return search_beams


def build_encoding(arguments: work.WorkerArguments) -> work.Run:
    import timm
    import transformers

    name, size = work.ENCODERS[arguments.subject]
    if name.startswith("timm/"):
        model = timm.create_model(name.removeprefix("timm/"), pretrained=True, num_classes=0)
    else:
        model = transformers.AutoModel.from_pretrained(name)
        model = getattr(model, "vision_model", model)
    layout = torch.channels_last if TUNED else torch.contiguous_format
    model = model.eval().to(_DEVICE, memory_format=layout)

    def encode(paths: np.ndarray) -> object:
        photos = (Image.open(path).convert("RGB") for path in paths)
        pixels = np.stack([photo.resize((size, size), Image.BICUBIC) for photo in photos])
        inputs = torch.from_numpy(pixels).to(_DEVICE).permute(0, 3, 1, 2) / 127.5 - 1
        with torch.inference_mode(), _use_precision():
            outputs = model(inputs.contiguous(memory_format=layout))
        return getattr(outputs, "pooler_output", outputs).cpu()

    batches = np.reshape(work.list_photos(arguments.shared_data), (-1, work.IMAGES))
    return lambda: list(map(encode, batches))


def build_embedding(arguments: work.WorkerArguments) -> work.Run:
    import transformers

    name = work.ENCODERS[arguments.subject][0]
    model = transformers.AutoModel.from_pretrained(name).text_model.eval().to(_DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    lines = (arguments.shared_data / "coco5k/sentences-20k.txt").read_text().lower().splitlines()

    def embed_sentences() -> object:
        options = {"padding": "max_length", "max_length": 64, "truncation": True}
        token_ids = tokenizer(lines[: work.SENTENCES], return_tensors="pt", **options).input_ids
        with torch.inference_mode(), _use_precision():
            return model(token_ids.to(_DEVICE)).pooler_output.cpu()

    return embed_sentences


if __name__ == "__main__":
    work.serve_timings(
        {
            "cross_entropy": lambda arguments: _build_step(arguments.subject, False),
            "self_critical": lambda arguments: _build_step(arguments.subject, True),
            "beam": build_beam_search,
            "encode": build_encoding,
            "caption": build_encoding,
            "embed": build_embedding,
        }
    )
