"""Questions for the accuracy benchmark whose messages say nothing of JSON or of the keys.

The model can learn what is wanted only from the schema. Each question is generated from its
answer. Only the keys that have one right value are scored.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bench import day
from bench.client import Body

NUMBERS = {2: "two", 3: "three", 4: "four", 5: "five", 7: "seven", 8: "eight", 9: "nine"}
NUMBERS |= {10: "ten", 12: "twelve", 15: "fifteen", 20: "twenty", 25: "twenty-five", 40: "forty"}
NAMES = ["Ana", "Zoë", "Tomás", "Mei", "Kofi", "Ingrid", "Ravi"]
STRING, INTEGER, BOOLEAN = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}


@dataclass(frozen=True)
class Form:
    schema: Body
    text: str
    answer: Body


Kind = Callable[[random.Random], Form]


def _object(**properties: Any) -> Body:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def _one_of(*values: str) -> Body:
    return STRING | {"enum": list(values)}


def _between(low: int, high: int) -> Body:
    return INTEGER | {"minimum": low, "maximum": high}


def _number(rng: random.Random, most: int = 40) -> tuple[int, str]:
    """A number, and how a person might write it."""
    number = rng.choice([each for each in NUMBERS if each <= most])
    return number, rng.choice([NUMBERS[number], NUMBERS[number], str(number)])


def _timer(rng: random.Random) -> Form:
    minutes, written = _number(rng)
    dish, chore = rng.choice(["pasta", "rice", "eggs"]), rng.choice(["call Mei", "feed the cat"])
    texts = [
        ("set_timer", f"Set a timer for {written} minutes for the {dish}."),
        ("set_timer", f"Start a {written} minute timer for the {dish}."),
        ("add_reminder", f"In {written} minutes, remind me to {chore}."),
    ]
    action, text = rng.choice(texts)
    return Form(day.COMMAND, text, {"action": action, "minutes_from_now": minutes})


def _heating(rng: random.Random) -> Form:
    rooms = ["kitchen", "living_room", "bedroom", "study"]
    room, degrees = rng.choice(rooms), rng.randint(14, 25)
    opening = rng.choice(["Heat the", "Please set the", "It feels wrong in here, so turn the"])
    text = f"{opening} {room.replace('_', ' ')} to {degrees} degrees."
    schema = _object(room=_one_of(*rooms), celsius=_between(5, 30))
    return Form(schema, text, {"room": room, "celsius": degrees})


def _drinks(rng: random.Random) -> Form:
    drinks = ["latte", "espresso", "tea", "mocha"]
    sizes = {"small": "S", "medium": "M", "large": "L"}
    drink, size, (count, written) = rng.choice(drinks), rng.choice(list(sizes)), _number(rng, 12)
    text = f"{rng.choice(['Could we have', 'We would like'])} {written} {size} {drink}s, please."
    schema = _object(drink=_one_of(*drinks), size=_one_of("S", "M", "L"), quantity=_between(1, 50))
    return Form(schema, text, {"drink": drink, "size": sizes[size], "quantity": count})


def _ticket(rng: random.Random) -> Form:
    texts = {
        "billing": ["I was charged twice for the {}.", "The invoice for my {} has the wrong sum."],
        "shipping": ["My {} still hasn't arrived.", "The courier took my {} to another street."],
        "repairs": ["My {} has stopped working. Can you fix it?", "The switch on my {} broke."],
    }
    team = rng.choice(list(texts))
    text = rng.choice(texts[team]).format(rng.choice(["kettle", "lamp", "radio", "fan"]))
    return Form(_object(team=_one_of(*texts)), text, {"team": team})


def _booking(rng: random.Random) -> Form:
    """The schema is as pydantic writes it."""
    name, (nights, written), breakfast = rng.choice(NAMES), _number(rng, 15), rng.random() < 0.5
    age = rng.randint(20, 80)
    meal = "with breakfast" if breakfast else "without breakfast"
    text = f"Book {written} nights for {name}, who is {age}, {meal}."
    schema = _object(guest={"$ref": "#/$defs/Guest"}, nights=_between(1, 30), breakfast=BOOLEAN)
    schema["$defs"] = {"Guest": _object(name=STRING | {"maxLength": 60}, age=INTEGER)}
    answer = {"guest": {"name": name, "age": age}, "nights": nights, "breakfast": breakfast}
    return Form(schema, text, answer)


def _scores(rng: random.Random) -> Form:
    names = rng.sample(NAMES, rng.randint(2, 3))
    players = [{"name": name, "points": rng.randint(2, 40)} for name in names]
    text = " and ".join(f"{each['name']} scored {each['points']}" for each in players) + "."
    player = _object(name=STRING, points=INTEGER | {"minimum": 0})
    return Form(_object(players={"type": "array", "items": player}), text, {"players": players})


def _forecast(rng: random.Random) -> Form:
    """Only the bounds tell a fraction from a percentage."""
    town, percent = rng.choice(["Porto", "Osaka", "Accra", "Leeds"]), 5 * rng.randint(3, 19)
    schema = _object(town=STRING, chance_of_rain={"type": "number", "minimum": 0, "maximum": 1})
    text = f"There is a {percent}% chance of rain in {town}."
    return Form(schema, text, {"town": town, "chance_of_rain": percent / 100})


def _meeting(rng: random.Random) -> Form:
    """The schema has an optional key, and an enum that pydantic has put among the definitions."""
    days = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
    weekday, hour, name = rng.choice(days), rng.randint(1, 6), rng.choice(NAMES)
    schema = _object(person=STRING, day={"$ref": "#/$defs/Day"}, hour=_between(0, 23))
    schema["properties"]["room"] = STRING
    schema["$defs"] = {"Day": _one_of(*(each.lower() for each in days))}
    text = f"Put me down to see {name} on {weekday} at {hour} pm."
    return Form(schema, text, {"person": name, "day": weekday, "hour": hour + 12})


def _player(rng: random.Random) -> Form:
    """The schema is a tagged union."""
    volume = _object(kind={"const": "volume"}, percent=_between(0, 100))
    skip = _object(kind={"const": "skip"}, seconds=_between(1, 600))
    number, written = _number(rng)
    text, command = rng.choice(
        [
            (f"Set the volume to {written} percent.", {"kind": "volume", "percent": number}),
            (f"Skip ahead {written} seconds.", {"kind": "skip", "seconds": number}),
        ]
    )
    return Form(_object(command={"anyOf": [volume, skip]}), text, {"command": command})


def _parcel(rng: random.Random) -> Form:
    code, kilos = f"{rng.choice(['AB', 'KX', 'TR'])}-{rng.randint(1000, 9999)}", rng.randint(2, 30)
    fragile = rng.random() < 0.5
    schema = _object(
        code=STRING | {"pattern": "^[A-Z]{2}-[0-9]{4}$"},
        kilograms={"type": "number", "exclusiveMinimum": 0, "maximum": 1000},
        fragile=BOOLEAN,
    )
    text = f"Parcel {code} weighs {kilos} kg and is {'' if fragile else 'not '}fragile."
    return Form(schema, text, {"code": code, "kilograms": kilos, "fragile": fragile})


def _price(rng: random.Random) -> Form:
    cents, thing = rng.randint(110, 2500), rng.choice(["soup", "ticket", "map", "umbrella"])
    amount = INTEGER | {"description": "The price in cents"}
    text = f"The {thing} costs {cents / 100:.2f} euros."
    schema = _object(item=STRING, amount=amount)
    return Form(schema, text, {"item": thing, "amount": cents})


def _trip(rng: random.Random) -> Form:
    countries = {"Portugal": "PT", "Japan": "JP", "Ghana": "GH", "Brazil": "BR", "Poland": "PL"}
    months = {"March": 3, "June": 6, "August": 8, "November": 11}
    country, month, date = rng.choice(list(countries)), rng.choice(list(months)), rng.randint(1, 28)
    schema = _object(
        to=STRING | {"description": "The country's two-letter ISO code"},
        when=STRING | {"description": "The date as YYYY-MM-DD"},
    )
    answer = {"to": countries[country], "when": f"2031-{months[month]:02}-{date:02}"}
    return Form(schema, f"We fly to {country} on {date} {month} 2031.", answer)


def _loan(rng: random.Random) -> Form:
    lender, borrower = rng.sample(NAMES, 2)
    texts = [f"{lender} lent {borrower} a ladder.", f"{borrower} borrowed a drill from {lender}."]
    schema = _object(
        a=STRING | {"description": "The name of the person who borrows"},
        b=STRING | {"description": "The name of the person who lends"},
    )
    return Form(schema, rng.choice(texts), {"a": borrower, "b": lender})


def _contact(rng: random.Random) -> Form:
    name, extension = rng.choice(NAMES), rng.choice([None, rng.randint(100, 999)])
    text = f"{name} works in sales" + (f" and is on extension {extension}." if extension else ".")
    optional = {"anyOf": [INTEGER, {"type": "null"}], "description": "Null if none is given"}
    schema = _object(name=STRING, extension=optional)
    return Form(schema, text, {"name": name, "extension": extension})


def _review(rng: random.Random) -> Form:
    texts = {
        1: ["I love this {}. It is the best that I have had.", "A wonderful {}, worth every cent."],
        2: ["The {} broke on the first day. Never again.", "An awful {}, and a waste of money."],
    }
    code = rng.choice(list(texts))
    text = rng.choice(texts[code]).format(rng.choice(["kettle", "lamp", "radio", "fan"]))
    described = _between(1, 2) | {"description": "1 if the review is positive, 2 if negative"}
    return Form(_object(code=described), text, {"code": code})


PLAIN: list[Kind] = [
    _timer,
    _heating,
    _drinks,
    _ticket,
    _booking,
    _scores,
    _forecast,
    _meeting,
    _player,
    _parcel,
]
"""The keys say what they mean."""
DESCRIBED: list[Kind] = [_price, _trip, _loan, _contact, _review]
"""Descriptions say what the keys mean."""
