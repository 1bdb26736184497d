"""Small changes to valid inputs: to their bytes, and to the values that they spell."""

import copy
import json
import re
from contextlib import suppress

NUMBERS = [0, 1, -1, 2, 255, 256, 2**16, 2**31 - 1, 2**31, 2**63 - 1, 2**63, 2**64, -(2**63) - 1, 10**400]
NUMBERS += [0.5, -0.0, 1.0, 1e-45, 5e-324, 1e39, 1e308, float("inf"), float("nan")]
TEXTS = [
    *" \n\r\t\0\x7f\x85\u2028\ufeff\ud83dé你🙂²\udcff\"'\\,.:=[]{}<>/~#",
    "",
    "~\0",
    "\0\ud83d",
    "~\ud83d",
]
TEXTS += ["null", "true", "NaN", "007", "-1", "a b", "x" * 300]
DTYPES = [f"torch.{name}" for name in ("bool", "int16", "float64", "complex128", "qint8", "uint4", "bits16")]
LITERALS = ["1e999", "-1e999", "9" * 5000, "0x" + "f" * 5000, "1979-05-27T07:32:00Z", "07:32:00"]
"""No writer gives these, or very deep lists, so a value holds a stand-in for each until it is text."""
_STAND_IN = re.compile(r'"@(literal|depth)(\d{1,4})"')
_PIECE = re.compile(r"<[^<>]*>|\[[A-Z_]+\]|\w+|.", re.DOTALL)


def mutated_bytes(rng, data):
    data = bytearray(data)
    for _ in range(_how_many(rng)):
        start, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        width = rng.choice([1, 1, 2, 4, 8])
        match rng.randrange(8):
            case 0 | 1 | 2 if start < len(data):
                data[start] ^= 1 << rng.randrange(8)
            case 3 | 4:  # Lengths and offsets fail at their extremes.
                extreme = rng.choice([0, 1, 256**width // 2 - 1, 256**width - 1])
                data[start : start + width] = extreme.to_bytes(width, "little")
            case 5:
                data[start : start + width] = data[other : other + rng.randrange(32)]
            case 6:
                data[start:start] = rng.randbytes(width)
            case 7:
                del data[start : rng.choice([start + width, None])]
    return bytes(data)


def mutated_text(rng, text, words=()):
    """Markers and words move whole."""
    pieces = _PIECE.findall(text) or [""]
    for _ in range(_how_many(rng)):
        start, new = rng.randrange(len(pieces)), rng.choice(rng.choice([pieces, TEXTS, words or TEXTS]))
        pieces[start : start + rng.randrange(3)] = [rng.choice([new, new, new, new[:20] * 200, ""])]
    return "".join(pieces)


def mutated_value(rng, value, donors=()):
    """Parts of the `donors`, which are other valid values, may end up in it."""
    root = [copy.deepcopy(value)]
    known = list(_places([value, *donors]))
    for _ in range(_how_many(rng)):
        owner, key = rng.choice(list(_places(root)))
        donor, donor_key = rng.choice(known)
        gift = copy.deepcopy(donor[donor_key])
        match rng.randrange(9):
            case 0 if owner is not root:
                del owner[key]
            case 1 if isinstance(owner, dict):
                owner[rng.choice([str(donor_key), str(donor_key), rng.choice(TEXTS)])] = gift
            case 1 if owner is not root:
                owner.insert(key, rng.choice([gift, copy.deepcopy(owner[key])]))
            case 2:
                owner[key] = gift
            case 3:
                owner[key] = rng.choice([None, True, False, [], {}, [owner[key]], {"a": owner[key]}])
            case 4:
                owner[key] = rng.choice([rng.choice(NUMBERS), rng.choice(TEXTS), _stand_in(rng)])
            case 5:  # Its copies change too, so that they still agree.
                new = rng.choice([gift, _of_the_same_kind(rng, owner[key], donors)])
                for other, own in [(o, k) for o, k in _places(root) if repr(o[k]) == repr(owner[key])]:
                    other[own] = copy.deepcopy(new)
            case _:
                owner[key] = _of_the_same_kind(rng, owner[key], donors)
    return root[0]


def mutated_json(rng, value, donors=()):
    if rng.random() < 0.15:
        return mutated_bytes(rng, json.dumps(value).encode())
    return as_json(mutated_value(rng, value, donors)).encode()


def as_json(value):
    return with_literals(json.dumps(value))


def with_literals(text):
    def spell(match):
        number = int(match[2])
        return "[" * number + "]" * number if match[1] == "depth" else LITERALS[number % len(LITERALS)]

    return _STAND_IN.sub(spell, text)


def random_text(rng):
    """Any that UTF-8 can hold."""
    return "".join(rng.choices([*TEXTS, "word"], k=rng.randrange(6))).encode(errors="replace").decode()


def random_value(rng, depth=2):
    """Any that strict JSON can hold."""
    match rng.randrange(6 if depth else 4):
        case 0:
            return rng.choice([None, True, False])
        case 1:
            return rng.choice([0, -7, 2**64, 0.5, -1.0, 1e-7, 1e300])
        case 2 | 3:
            return random_text(rng)
        case 4:
            return [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return {
        key: random_value(rng, depth - 1) for key in rng.sample(["a", "b c", "é", "x-1"], k=rng.randrange(3))
    }


def strict_json(data):
    """Python's reader also takes NaN and Infinity, which `int` does not."""
    return json.loads(data, parse_constant=int)


def _how_many(rng):
    return rng.choice([1, 1, 1, 2, 2, 4])


def _stand_in(rng):
    # Just short of Python's limit, a value can be read and then fail in whatever goes a little deeper.
    depth = rng.choice([rng.randrange(1100), rng.randrange(920, 990)])
    return rng.choice([f"@literal{rng.randrange(len(LITERALS))}", f"@depth{depth}"])


def _places(owner):
    for key in owner if isinstance(owner, dict) else range(len(owner)):
        yield owner, key
        if isinstance(owner[key], dict | list):
            yield from _places(owner[key])


def _of_the_same_kind(rng, value, donors):
    """It passes a check of types, and so reaches the code behind that."""
    match value:
        case bool():
            return not value
        case int() | float():
            return rng.choice([value + 1, value - 1, value * 2, rng.choice(NUMBERS), rng.choice(NUMBERS)])
        case str():
            with suppress(ValueError, RecursionError):
                if isinstance(inner := json.loads(value), dict | list) and len(value) < 500:
                    return as_json(mutated_value(rng, inner, donors))
            if value.startswith("torch."):
                return rng.choice(DTYPES)
            return mutated_text(rng, value)
        case list():
            pool = [*value, 0, rng.choice(NUMBERS)] if all(type(item) is int for item in value) else value
            return copy.deepcopy(rng.choices(pool, k=rng.randrange(2 * len(value) + 2)))
        case dict():
            return value | {rng.choice(["a", *TEXTS]): rng.choice([random_value(rng), _stand_in(rng)])}
    return random_value(rng)
