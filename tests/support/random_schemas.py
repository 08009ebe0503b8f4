"""Seeded schemas whose values are all small."""

WORDS = ["name", "city", "age", "año", "tags", "price", "done", "note", "色", "unit", "day"]


def random_object(pick, depth=2):
    keys = pick.sample(WORDS, pick.randint(1, 3))
    properties = {key: _random_value(pick, depth - 1) for key in keys}
    required = [key for key in keys if pick.random() < 0.7]
    return {"type": "object", "properties": properties, "required": required}


def _random_value(pick, depth):
    low = pick.randint(-50, 50)
    leaves = [
        {"type": "string", "minLength": pick.randint(0, 2), "maxLength": pick.randint(2, 20)},
        {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{1,3}$"},
        {"type": "string", "format": pick.choice(["date", "ipv4"])},
        {"type": "integer", "minimum": low, "exclusiveMaximum": low + pick.randint(1, 500)},
        {"type": "number", "minimum": low, "maximum": low + 9.5},
        {"type": ["boolean", "null"]},
        {"enum": pick.sample(WORDS, 3)},
    ]
    if not depth or pick.random() < 0.6:
        return pick.choice(leaves)
    return pick.choice(
        [
            random_object(pick, depth),
            {"type": "array", "items": _random_value(pick, depth - 1), "maxItems": 3},
            {"anyOf": pick.sample(leaves, 2)},
        ]
    )
