"""Very small checkpoints with seeded weights, in the layouts of timm and transformers."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy
import sentencepiece

WIDTH = 16
"""Of the transformers, which have two layers of two heads."""
_TOWER = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}


class _SeededWeights(dict[str, np.ndarray]):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self._random = np.random.RandomState(seed)  # Unlike Generator's, its stream is frozen.

    def add_normal(self, name: str, shape: tuple[int, ...], std: float, mean: float = 0.0) -> None:
        self[name] = self._random.normal(mean, std, shape).astype(np.float32)

    def add_norm(self, name: str, width: int) -> None:
        self.add_normal(f"{name}.weight", (width,), 0.1, mean=1.0)
        self.add_normal(f"{name}.bias", (width,), 0.1)

    def add_linear(self, name: str, *shape: int) -> None:
        self.add_normal(f"{name}.weight", shape, np.prod(shape[1:]) ** -0.5)
        self.add_normal(f"{name}.bias", shape[:1], 0.1)

    def add_conv_norm(self, conv: str, norm: str, inputs: int, outputs: int, *size: int) -> None:
        """`size` is the kernel's height and width, or one value for both."""
        shape = (outputs, inputs, size[0], size[-1])
        self.add_normal(f"{conv}.weight", shape, np.prod(shape[1:]) ** -0.5)
        self.add_norm(norm, outputs)
        self.add_normal(f"{norm}.running_mean", (outputs,), 0.1)
        self.add_normal(f"{norm}.running_var", (outputs,), 0.1, mean=1.0)

    def save(self, directory: Path, config: dict) -> Path:
        directory.mkdir(parents=True, exist_ok=True)
        safetensors.numpy.save_file(self, directory / "model.safetensors", {"format": "pt"})
        (directory / "config.json").write_text(json.dumps(config))
        return directory


def write_resnet(directory: Path, seed: int = 0) -> Path:
    """One basic block in each stage."""
    weights = _SeededWeights(seed)
    weights.add_conv_norm("conv1", "bn1", 3, 8, 7)
    for stage, (inputs, outputs) in enumerate([(8, 8), (8, 16), (16, 24), (24, 32)], 1):
        block = f"layer{stage}.0"
        weights.add_conv_norm(f"{block}.conv1", f"{block}.bn1", inputs, outputs, 3)
        weights.add_conv_norm(f"{block}.conv2", f"{block}.bn2", outputs, outputs, 3)
        if stage > 1:
            weights.add_conv_norm(
                f"{block}.downsample.0", f"{block}.downsample.1", inputs, outputs, 1
            )
    config = {"architecture": "resnet10", "pretrained_cfg": {"input_size": [3, 64, 64]}}
    return weights.save(directory, config)


def write_inception(directory: Path) -> Path:
    """Every layer of Inception-v4 at 1/32 of its width, for 107-pixel images."""
    from wsuic_tf.core.encoders.inception import InceptionV4

    weights = _SeededWeights(3)
    for name, layer in InceptionV4({"stem_width": 1}).convs.items():
        *size, inputs, outputs = layer.kernel.shape
        weights.add_conv_norm(
            f"features.{name}.conv", f"features.{name}.bn", inputs, outputs, *size
        )
        weights[f"features.{name}.bn.bias"] += 0.5  # Keeps the few channels of a ReLU active.
    config = {"architecture": "inception_v4", "pretrained_cfg": {"input_size": [3, 107, 107]}}
    return weights.save(directory, config)


def write_dinov2(directory: Path) -> Path:
    """With the giant's SwiGLU, and positions for 5x5 patches of 8 pixels."""
    weights = _SeededWeights(1)
    # Small embeddings make the first LayerNorm sensitive to its epsilon.
    weights.add_normal("embeddings.cls_token", (1, 1, WIDTH), 0.01)
    weights.add_normal("embeddings.mask_token", (1, WIDTH), 0.01)
    weights.add_normal("embeddings.position_embeddings", (1, 26, WIDTH), 0.01)
    weights.add_normal("embeddings.patch_embeddings.projection.weight", (WIDTH, 3, 8, 8), 0.001)
    weights.add_normal("embeddings.patch_embeddings.projection.bias", (WIDTH,), 0.01)
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            weights.add_linear(f"{layer}.attention.{name}", WIDTH, WIDTH)
        for index in (1, 2):
            weights.add_norm(f"{layer}.norm{index}", WIDTH)
            weights.add_normal(f"{layer}.layer_scale{index}.lambda1", (WIDTH,), 0.5)
        weights.add_linear(f"{layer}.mlp.weights_in", 2 * 48, WIDTH)
        weights.add_linear(f"{layer}.mlp.weights_out", WIDTH, 48)
    weights.add_norm("layernorm", WIDTH)
    options = {"image_size": 40, "patch_size": 8, "use_swiglu_ffn": True}
    return weights.save(directory, {"model_type": "dinov2", **_TOWER, **options})


def write_siglip(directory: Path, vocabulary_size: int = 64) -> Path:
    """Both towers, for 32-pixel images and 12 tokens; `write_tokenizer` completes it."""
    weights = _SeededWeights(2)

    def add_feed_forward(prefix: str, norm: str) -> None:
        weights.add_norm(f"{prefix}.{norm}", WIDTH)
        weights.add_linear(f"{prefix}.mlp.fc1", 32, WIDTH)
        weights.add_linear(f"{prefix}.mlp.fc2", WIDTH, 32)

    for tower, positions in (("vision_model", 16), ("text_model", 12)):
        weights.add_normal(f"{tower}.embeddings.position_embedding.weight", (positions, WIDTH), 0.5)
        for layer in (f"{tower}.encoder.layers.0", f"{tower}.encoder.layers.1"):
            weights.add_norm(f"{layer}.layer_norm1", WIDTH)
            for name in ("q", "k", "v", "out"):
                weights.add_linear(f"{layer}.self_attn.{name}_proj", WIDTH, WIDTH)
            add_feed_forward(layer, "layer_norm2")
    weights.add_linear("vision_model.embeddings.patch_embedding", WIDTH, 3, 8, 8)
    weights.add_norm("vision_model.post_layernorm", WIDTH)
    weights.add_normal("vision_model.head.probe", (1, 1, WIDTH), 1.0)
    weights.add_normal("vision_model.head.attention.in_proj_weight", (3 * WIDTH, WIDTH), 0.25)
    weights.add_normal("vision_model.head.attention.in_proj_bias", (3 * WIDTH,), 0.1)
    weights.add_linear("vision_model.head.attention.out_proj", WIDTH, WIDTH)
    add_feed_forward("vision_model.head", "layernorm")
    weights.add_normal("text_model.embeddings.token_embedding.weight", (vocabulary_size, WIDTH), 1)
    weights.add_norm("text_model.final_layer_norm", WIDTH)
    weights.add_linear("text_model.head", WIDTH, WIDTH)
    tower = {**_TOWER, "intermediate_size": 32}
    config = {
        "model_type": "siglip",
        "vision_config": {**tower, "image_size": 32, "patch_size": 8},
        "text_config": {**tower, "vocab_size": vocabulary_size, "max_position_embeddings": 12},
    }
    return weights.save(directory, config)


def write_siglip2(directory: Path, sentences: list[str]) -> Path:
    """A complete multilingual checkpoint, whose tokenizer holds the characters of `sentences`."""
    write_siglip(directory, 256_000)
    return write_tokenizer(directory, sentences, "tokenizer.model", "char")


def write_tokenizer(
    directory: Path, sentences: list[str], file_name: str = "spiece.model", unit: str = "word"
) -> Path:
    """A tokenizer for `write_siglip` that holds the most frequent words of `sentences`."""
    with (directory / file_name).open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=file,
            model_type=unit,
            vocab_size=64,
            hard_vocab_limit=False,
            pad_id=0,
            eos_id=1,
            unk_id=2,
            bos_id=-1,
            minloglevel=2,
        )
    return directory
