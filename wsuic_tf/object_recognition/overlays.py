"""Draws activation maps, instances and relations over an image."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

type Color = tuple[int, int, int]
type LabeledEdge = tuple[str, int | None, int | None]
"""A relation's legend text, and the instance indices of its subject and object, if it has them."""

# Okabe and Ito's palette, which colour-blind readers can distinguish.
_PALETTE: tuple[Color, ...] = (
    (230, 159, 0),
    (86, 180, 233),
    (0, 158, 115),
    (240, 228, 66),
    (204, 121, 167),
    (213, 94, 0),
    (0, 114, 178),
)
_WHITE, _BLACK = (255, 255, 255), (0, 0, 0)
_LINE_HEIGHT = 17


def _get_color(index: int) -> Color:
    return _PALETTE[index % len(_PALETTE)]


def _resize_map(values: np.ndarray, image: Image.Image) -> np.ndarray:
    source = Image.fromarray(values.astype(np.float32))
    return np.asarray(source.resize(image.size, Image.Resampling.BILINEAR))


def _desaturate_image(image: Image.Image) -> Image.Image:
    return Image.blend(image, image.convert("L").convert("RGB"), 0.7)


def _blend_color(canvas: Image.Image, color: Color, opacity: np.ndarray) -> None:
    canvas.paste(color, mask=Image.fromarray((255 * opacity).astype(np.uint8)))


def _draw_legend(canvas: Image.Image, lines: Sequence[tuple[str, Color]], top: int) -> None:
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(13)
    for index, (text, color) in enumerate(lines):
        y = top + index * _LINE_HEIGHT
        draw.rectangle((0, y, font.getlength(text) + 8, y + _LINE_HEIGHT - 1), color)
        draw.text((4, y + 1), text, _BLACK, font)


def _draw_arrow(canvas: Image.Image, tail: complex, head: complex) -> None:
    barb = 11 * np.exp(1j * np.angle(tail - head))
    points = [tail, head, head + barb * np.exp(0.45j), head, head + barb * np.exp(-0.45j)]
    for color, width in (_BLACK, 4), (_WHITE, 2):
        ImageDraw.Draw(canvas).line([(point.real, point.imag) for point in points], color, width)


def draw_cam_overlay(image: Image.Image, cams: np.ndarray, labels: Sequence[str]) -> Image.Image:
    """Colours each pixel by the argmax of `cams` [P, h, w], which `labels` name in the legend."""
    canvas = _desaturate_image(image)
    if len(cams):
        maps = np.stack([_resize_map(cam, image) for cam in cams])
        argmax = maps.argmax(axis=0)
        for index, activation in enumerate(maps):
            _blend_color(canvas, _get_color(index), 0.8 * activation * (argmax == index))
    _draw_legend(canvas, [(text, _get_color(index)) for index, text in enumerate(labels)], 0)
    return canvas


def draw_instance_overlay(
    image: Image.Image,
    masks: Sequence[np.ndarray],
    labels: Sequence[str],
    edges: Sequence[LabeledEdge],
) -> Image.Image:
    """Outlines each mask, and draws an arrow from each relation's subject to its object."""
    canvas, centers = _desaturate_image(image), {}
    for index, mask in reversed(list(enumerate(masks))):  # The best mask is drawn on top.
        interior = _resize_map(mask, image) > 0.5
        outline = interior & ~ndimage.binary_erosion(interior, iterations=2)
        _blend_color(canvas, _get_color(index), np.maximum(0.5 * interior, outline))
        y, x = np.array(ndimage.center_of_mass(mask)) / mask.shape * interior.shape
        centers[index] = complex(x, y)
    for _, subject, target in edges:
        if subject is not None and target is not None:
            _draw_arrow(canvas, centers[subject], centers[target])
    _draw_legend(canvas, [(text, _get_color(index)) for index, text in enumerate(labels)], 0)
    lines = [(text, _WHITE) for text, _, _ in edges]
    _draw_legend(canvas, lines, canvas.height - len(lines) * _LINE_HEIGHT)
    return canvas
