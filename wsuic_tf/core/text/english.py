"""Built-in English word lists for phrase matching."""


def _parse_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _parse_name_lists(text: str) -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(entry.strip().split(", ")) for entry in " ".join(text.split()).split(";"))


ALIASES = _parse_name_lists("""
    bicycle, bike; motorcycle, motorbike; airplane, aeroplane, plane; child, kid; man, guy;
    woman, lady; couch, sofa; tv, television; refrigerator, fridge; donut, doughnut;
    cell phone, cellphone, mobile phone, smartphone; hot dog, hotdog; ocean, sea; street, road;
    forest, woods; rock, stone; store, shop; stairs, steps, staircase; cyclist, bicyclist;
    glasses, eyeglasses; t-shirt, t shirt, tshirt; tie, necktie; truck, lorry; racket, racquet;
    tennis racket, tennis racquet; hair drier, hair dryer; remote, remote control;
    traffic light, traffic signal, stoplight; fire hydrant, hydrant; pants, trousers;
    jacket, coat; surfboard, surf board; skateboard, skate board; wetsuit, wet suit
""")
"""Each entry lists synonyms."""

RELATION_ALIASES = _parse_name_lists("""
    next to, beside; under, below, beneath, underneath; lying, laying; lying on, laying on;
    on top of, atop; jumping, leaping
""")

GROUPS = _parse_name_lists("""
    person, man, woman, child, people, adult, teenager, player, rider, skier, surfer, climber,
    hiker, skateboarder, snowboarder, worker, human;
    people, crowd; child, boy, girl, baby, toddler; rider, biker, cyclist; biker, cyclist;
    dog, puppy, greyhound, terrier, poodle, retriever, collie, labrador, beagle, bulldog;
    cat, kitten; cow, cattle, bull; sheep, lamb; horse, pony; bird, duck, goose, seagull, pigeon;
    animal, dog, cat, horse, cow, sheep, bird, bear, elephant, zebra, giraffe;
    vehicle, car, truck, bus, motorcycle; car, taxi; boat, canoe, kayak, raft, sailboat, ship;
    ball, football, basketball, baseball, soccer ball, tennis ball, sports ball;
    water, ocean, lake, river, stream, pool, pond, puddle, wave, waterfall; shore, beach;
    hat, cap; shirt, t-shirt; pants, jeans; glasses, sunglasses; bag, backpack, handbag, purse;
    table, dining table; plant, potted plant; phone, cell phone; racket, tennis racket;
    bat, baseball bat; computer, laptop; path, trail; building, house; toy, frisbee;
    fruit, apple, banana; food, fruit, pizza, sandwich, cake, donut, hot dog
""")
"""Each entry is a hypernym followed by its hyponyms."""

SHORT_NAMES = {
    "sports ball": "ball",
    "dining table": "table",
    "potted plant": "plant",
    "cell phone": "phone",
    "tennis racket": "racket",
    "baseball bat": "bat",
}
"""Short forms of COCO class names, used unless the short form is itself a class."""

PLURAL_ONLY = _parse_words("glasses shorts woods goods greens tights news")
"""Nouns whose singular form has another meaning."""

SINGULAR_OVERRIDES = {
    "people": "people",  # Flickr8k and Visual Genome have it as a class beside "person".
    "peoples": "people",
    "jeans": "jean",
    "scissors": "scissor",
    "daisies": "daisy",
    "lens": "lens",
    "lenses": "lens",
}
"""The nouns for which phrase matching needs another singular than `pluralizer` gives."""

NOUNS_IN_ING = _parse_words("""
    building ceiling clothing railing painting evening morning wedding awning icing frosting
    topping dressing earring pudding living dining parking
""")

FUNCTION_WORDS = _parse_words("""
    a an the this that these those some any each every all both other another several many much
    few more most no not one two three four five six seven eight nine ten there here
    i you he she it we they me him her us them my your his its our their who whom whose which what
    itself himself herself themselves someone something
    be am is are was were been being have has had having do does did doing can could will would
    shall should may might must get gets getting got go goes going
    and or but nor so if as than then while whilst when where because also very just too
    of in on at to for from by with without into onto over under up down out off through across
    along around about above below behind beside between near next against among towards toward
    during after before inside outside past away together front top side
""")
