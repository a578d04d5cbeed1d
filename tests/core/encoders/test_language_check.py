"""Which corpora the English-only text tower accepts. The sentences were written for this test."""

import pytest

from wsuic_tf.core.encoders import language_check
from wsuic_tf.core.encoders.language_check import require_english
from wsuic_tf.core.io.errors import UserError

ENGLISH = {
    "shapes": [
        "a red star",
        "a blue square above a circle",
        "purple triangle",
        "two green circles",
    ],
    "aerial": ["chaparral", "a dense residential area", "tennis court", "mobile home park"],
    "radiology": [
        "no pneumothorax or pleural effusion",
        "cardiomediastinal silhouette unremarkable",
        "bibasilar atelectasis",
        "mild cardiomegaly",
    ],
    "dermatology": [
        "seborrheic keratosis",
        "melanocytic nevus",
        "basal cell carcinoma",
        "actinic keratosis",
    ],
    "species": [
        "Quercus robur leaf",
        "Passer domesticus on a twig",
        "Amanita muscaria",
        "Vulpes vulpes cub",
    ],
    "misspelled": [
        "a dgo runing on teh gras",
        "two ppl sittin on da bench",
        "lil kitty sleepin",
        "grey colour aeroplane at harbour",
    ],
    "tags": [
        "1girl, solo, long_hair, kimono, sakura",
        "bokeh, 35mm, f/1.8, portra 400",
        "4k octane render, artstation",
        "1boy, katana, haori, chibi",
    ],
    "dishes": ["spaghetti carbonara", "chicken tikka masala", "tacos al pastor", "creme brulee"],
    "identifiers": [
        "M8x1.25 hex bolt DIN 933",
        "SKF 6204-2RS bearing",
        "10k 0603 resistor",
        "IMG_2041",
    ],
}
NON_ENGLISH = {
    "chinese": ["一只狗在沙滩上奔跑。", "两个孩子在公园里玩。", "骑马的人。"],
    "japanese": ["犬が浜辺を走っている。", "ソファの上の猫"],
    "hindi": ["एक कुत्ता घास पर दौड़ रहा है।"],
    "russian": ["Собака бежит по пляжу.", "Двое детей играют в парке.", "Кот на диване"],
    "german": [
        "Ein Hund läuft über die Wiese.",
        "Zwei Kinder spielen im Sand.",
        "Ein Mann fährt Rad.",
        "Eine Frau mit Hut",
    ],
    "spanish": [
        "Un perro corre por la playa.",
        "Dos niños juegan en el parque.",
        "Un hombre monta a caballo.",
        "Una mujer con sombrero",
    ],
    "french": [
        "Un chien court sur la plage.",
        "Deux enfants jouent dans le parc.",
        "Un homme à cheval.",
        "Une femme avec un chapeau",
    ],
    "dutch": [
        "Een hond rent over het strand.",
        "Twee kinderen spelen in het park.",
        "Een man op een paard.",
        "Een vrouw met een hoed",
    ],
    "indonesian": [
        "Seekor anjing berlari di pantai.",
        "Dua anak bermain di taman.",
        "Seorang pria naik kuda.",
        "Kucing tidur di sofa",
    ],
    "short_spanish": ["estrella roja", "círculo azul", "triángulo verde", "cuadrado amarillo"],
}


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(
        language_check.log, "warning", lambda text, *values: messages.append(text % values)
    )
    return messages


@pytest.mark.parametrize("sentences", [*ENGLISH.values(), [], ["...", "42"]])
def test_english_corpus_passes_without_warning(sentences, warnings):
    require_english(sentences, "tower")
    assert warnings == []


@pytest.mark.parametrize("language", NON_ENGLISH)
def test_non_english_corpus_raises_one_line_error_with_the_setting(language):
    with pytest.raises(UserError, match=r"encoder\.name=google/siglip2-base-patch16-224") as raised:
        require_english(NON_ENGLISH[language], "tower")
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("language", ["chinese", "german", "spanish"])
def test_mixed_corpus_is_rejected_at_a_fifth_and_logged_at_a_fiftieth(language, warnings):
    english = ["a dog runs on the beach"] * len(NON_ENGLISH[language])
    with pytest.raises(UserError, match="not English"):
        require_english(english * 4 + NON_ENGLISH[language], "tower")
    require_english(english * 49 + NON_ENGLISH[language], "tower")
    assert len(warnings) == 1 and "siglip2" in warnings[0]


@pytest.mark.parametrize("path", ["aerial/sentences.txt", "coco5k/sentences.txt"])
def test_real_english_corpus_passes_without_warning(shared_data, path, warnings):
    require_english((shared_data / path).read_text().splitlines()[:1000], "tower")
    assert warnings == []
