"""What timm and transformers compute for seeded inputs, stored so that tests need no PyTorch.

To regenerate, where torch, timm, transformers and sentencepiece are installed:

    python -m tests.core.encoders.encoder_references
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from tests import tiny_encoders

PATH = Path(__file__).with_suffix(".npz")
SIGLIP = "google/siglip-base-patch16-224"
SIGLIP2 = "google/siglip2-base-patch16-224"
HUB_SIZES = {
    "timm/inception_v4.tf_in1k": 299,
    "timm/resnet18.a1_in1k": 224,
    "timm/resnet50.tv_in1k": 224,
    "facebook/dinov2-small": 224,
    SIGLIP: 224,
    SIGLIP2: 224,
}
SENTENCES = {
    SIGLIP: ["A dog's T-shirt,  on the GRASS!", "Café собака 狗", "word " * 100, ""],
    SIGLIP2: [
        "A dog's T-shirt, on the GRASS!",
        "Ein Hund läuft über die Straße. ¿Собака?",
        "两只狗在草地上跑。कुत्ता 🐕",
        "word " * 100,
        "",
    ],
}
TINY_TOKENS = np.arange(24).reshape(2, 12) * 5 % 64
ODD_SIZE = (51, 67)
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def generate_pixels(height: int, width: int) -> np.ndarray:
    """uint8 [2, height, width, 3]: coloured squares with noise on top."""
    random = np.random.RandomState(0)
    squares = random.randint(0, 200, (2, height // 20 + 1, width // 20 + 1, 3))
    coarse = squares.repeat(20, axis=1).repeat(20, axis=2)[:, :height, :width]
    return (coarse + random.randint(0, 56, coarse.shape)).astype(np.uint8)


def sample_values(values: Any) -> np.ndarray:
    """Up to 1,024 values from all over a tensor, to keep the stored file small."""
    flat = np.asarray(values, np.float32).ravel()
    return flat[np.random.RandomState(0).permutation(len(flat))[:1024]]


def _build_torch_inputs(size: tuple[int, int], mean: Any, std: Any) -> Any:
    import torch

    return torch.tensor((generate_pixels(*size) / 255 - mean) / std).float().permute(0, 3, 1, 2)


def _run_timm(model: Any, size: tuple[int, int], mean: Any, std: Any) -> dict[str, Any]:
    maps = model.eval().forward_features(_build_torch_inputs(size, mean, std))
    return {"pooled": maps.mean((2, 3)), "grid": maps.permute(0, 2, 3, 1)}


def _load_tiny_resnet(directory: Path, last_stride: int) -> Any:
    import safetensors.torch
    import timm.models.resnet as resnet
    from torch import nn

    model = resnet.ResNet(resnet.BasicBlock, (1,) * 4, channels=(8, 16, 24, 32), num_classes=0)
    model.conv1, model.bn1 = nn.Conv2d(3, 8, 7, 2, 3, bias=False), nn.BatchNorm2d(8)
    model.layer1[0] = resnet.BasicBlock(8, 8)
    model.layer4[0].conv1.stride = model.layer4[0].downsample[0].stride = (last_stride,) * 2
    model.load_state_dict(safetensors.torch.load_file(directory / "model.safetensors"))
    return model


def _run_transformers(name: Any, size: tuple[int, int], tokens: Any = None) -> dict[str, Any]:
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(name)
    if model.config.model_type == "dinov2":
        output = model(_build_torch_inputs(size, *_IMAGENET))
        return {"pooled": output.pooler_output, "grid": output.last_hidden_state[:, 1:]}
    output = model.vision_model(_build_torch_inputs(size, 0.5, 0.5), interpolate_pos_encoding=True)
    text = model.text_model(torch.tensor(tokens)).pooler_output
    return {"pooled": output.pooler_output, "grid": output.last_hidden_state, "text": text}


def _tokenize_sentences(name: str, sentences: list[str]) -> np.ndarray:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    # SigLIP 2 was trained on lower case, which Gemma's tokenizer leaves to its caller.
    texts = [sentence.lower() for sentence in sentences]
    return np.array(
        tokenizer(texts, padding="max_length", max_length=64, truncation=True).input_ids
    )


def main() -> None:
    import timm
    import torch

    torch.set_grad_enabled(False)
    tokens = {name: _tokenize_sentences(name, texts) for name, texts in SENTENCES.items()}
    outputs = {}
    for name, side in HUB_SIZES.items():
        if name.startswith("timm/"):
            model = timm.create_model(f"hf-hub:{name}", pretrained=True)
            statistics = model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
            outputs[name] = _run_timm(model, (side, side), *statistics)
        else:
            outputs[name] = _run_transformers(name, (side, side), tokens.get(name))
    with tempfile.TemporaryDirectory() as temporary_directory:
        resnet = tiny_encoders.write_resnet(Path(temporary_directory, "resnet"))
        dinov2 = tiny_encoders.write_dinov2(Path(temporary_directory, "dinov2"))
        siglip = tiny_encoders.write_siglip(Path(temporary_directory, "siglip"))
        for suffix, size, last_stride in (("", (32, 32), 2), (" odd", ODD_SIZE, 1)):
            model = _load_tiny_resnet(resnet, last_stride)
            outputs[f"resnet{suffix}"] = _run_timm(model, size, *_IMAGENET)
            outputs[f"dinov2{suffix}"] = _run_transformers(dinov2, size)
            outputs[f"siglip{suffix}"] = _run_transformers(siglip, size, TINY_TOKENS)
    samples = {
        f"{name} {output_name}": sample_values(values.numpy())
        for name, model_outputs in outputs.items()
        for output_name, values in model_outputs.items()
    }
    np.savez_compressed(PATH, **{f"{name} tokens": ids for name, ids in tokens.items()}, **samples)


if __name__ == "__main__":
    main()
