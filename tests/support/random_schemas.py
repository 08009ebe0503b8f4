"""Generates random JSON schemas that allow only short values, from a seeded `random.Random`."""

WORDS = ["name", "city", "age", "año", "tags", "price", "done", "note", "色", "unit", "day"]


def random_object(rng, depth=2):
    keys = rng.sample(WORDS, rng.randint(1, 3))
    properties = {key: _random_value(rng, depth - 1) for key in keys}
    required = [key for key in keys if rng.random() < 0.7]
    return {"type": "object", "properties": properties, "required": required}


def _random_value(rng, depth):
    low = rng.randint(-50, 50)
    leaves = [
        {"type": "string", "minLength": rng.randint(0, 2), "maxLength": rng.randint(2, 20)},
        {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{1,3}$"},
        {"type": "string", "format": rng.choice(["date", "ipv4"])},
        {"type": "integer", "minimum": low, "exclusiveMaximum": low + rng.randint(1, 500)},
        {"type": "number", "minimum": low, "maximum": low + 9.5},
        {"type": ["boolean", "null"]},
        {"enum": rng.sample(WORDS, 3)},
    ]
    if not depth or rng.random() < 0.6:
        return rng.choice(leaves)
    return rng.choice(
        [
            random_object(rng, depth),
            {"type": "array", "items": _random_value(rng, depth - 1), "maxItems": 3},
            {"anyOf": rng.sample(leaves, 2)},
        ]
    )
