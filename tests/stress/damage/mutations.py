"""Random edits of bytes, of JSON data and of text. Each takes a `random.Random` first."""

import copy
import json
import re

SMALL_NUMBERS = [0, 1, -1, 2, -2, 3, -3, 4, 5, 7, 8, 16, 33]
HUGE_NUMBERS = [2**k + d for k in (16, 31, 32, 40, 61, 62, 63) for d in (-1, 0)]
HUGE_NUMBERS += [-(2**31), -(2**31) - 1, -(2**62), 1 - 2**63, -(2**63), 2**64 - 1]

_ODD_TEXTS = ["", " ", "\0", "\n", "é", "\ud800", "..", "a/b", '"', "%s{}", "n" * 5000]
_ODD_VALUES = [None, True, 1.5, float("nan"), float("inf"), 10**400, [], {}, [[]], {"": None}]
_NESTED = "nested more deeply than json.dumps can write"
_TOKEN = re.compile(r"\\[0-9A-F]{2}|[%@#]?[A-Za-z_][\w.]*|%\d+|-?\d+(?:\.\d+(?:e[-+]?\d+)?)?")


def other_number(rng, number):
    """Mostly a near one, since that gets past the first checks."""
    near = [number + 1, number - 1, -number, number * 2]
    return rng.choice(rng.choice([near, SMALL_NUMBERS, SMALL_NUMBERS, HUGE_NUMBERS]))


def edit_list(rng, entries):
    """Removes, repeats, swaps or drops entries of a sequence that has some."""
    entries, i, j = list(entries), rng.randrange(len(entries)), rng.randrange(len(entries))
    match rng.choice(["remove", "repeat", "swap", "remove", "repeat", "swap", "cut"]):
        case "remove":
            del entries[i]
        case "repeat":
            entries.insert(j, copy.deepcopy(entries[i]))
        case "swap":
            entries[i], entries[j] = entries[j], entries[i]
        case "cut":
            del entries[i:]
    return entries


def edit_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        if not data:
            break
        # Headers lie at the start, and the directory of a zip file at the end.
        reach = rng.choice([len(data), len(data), min(len(data), 200)])
        at, length = rng.choice([1, 1, -1]) * rng.randrange(reach) % len(data), rng.randint(1, 24)
        match rng.choice(["flip", "flip", "set", "count", "cut", "insert", "remove", "splice"]):
            case "flip":
                data[at] ^= 1 << rng.randrange(8)
            case "set":
                data[at] = rng.choice([0, 1, 0x7F, 0x80, 0xFF, rng.randrange(256)])
            case "count":
                data[at : at + 8] = (other_number(rng, data[at]) % 2**64).to_bytes(8, "little")
            case "cut":
                del data[at:]
            case "insert":
                data[at:at] = rng.randbytes(length)
            case "remove":
                del data[at : at + length]
            case "splice":
                source = rng.randrange(len(data))
                data[at : at + rng.choice([0, length])] = data[source : source + length]
    return bytes(data)


def _places(data):
    for key, value in list(data.items() if isinstance(data, dict) else enumerate(data)):
        yield data, key
        if isinstance(value, dict | list):
            yield from _places(value)


def edit_json(rng, data):
    """The text of JSON data with one value changed, moved or removed."""
    root = [copy.deepcopy(data)]
    places = list(_places(root))
    holder, key = rng.choice(places)
    value = holder[key]
    alike = [other[k] for other, k in places if type(other[k]) is type(value)]
    if isinstance(holder, dict) and rng.random() < 0.15:
        del holder[key]
        if rng.random() < 0.6:
            holder[rng.choice([*_ODD_TEXTS, *holder, "-1", "99"])] = value
    elif rng.random() < 0.15:
        holder[key] = rng.choice([*_ODD_VALUES, *_ODD_TEXTS, _NESTED, _NESTED, _NESTED])
    elif isinstance(value, bool):
        holder[key] = not value
    elif isinstance(value, int):
        holder[key] = other_number(rng, value)
    elif isinstance(value, list) and value and rng.random() < 0.7:
        holder[key] = edit_list(rng, value)
    elif isinstance(value, str) and rng.random() < 0.4:
        holder[key] = rng.choice(_ODD_TEXTS)
    else:
        holder[key] = copy.deepcopy(rng.choice(alike))
    depth = rng.choice([50, 300, 900, 100_000])
    opening, closing = rng.choice([("[", "]"), ('["clip",', "]"), ('{"tuple":[', "]}")])
    nest = opening * depth + json.dumps(value) + closing * depth
    return json.dumps(root[0]).replace(json.dumps(_NESTED), nest).encode()


def edit_text(rng, text):
    """Edits a line, or changes a word or a number: in one place, or wherever it stands."""
    if rng.random() < 0.2:
        return "\n".join(edit_list(rng, text.splitlines()))
    tokens = list(_TOKEN.finditer(text))
    numbers = [token for token in tokens if re.fullmatch(r"-?\d+", token[0])]
    token = rng.choice(rng.choice([tokens, numbers or tokens]))
    if token in numbers:
        new = str(other_number(rng, int(token[0])))
    elif rng.random() < 0.03:
        new = rng.choice(["[", "(", "{", "-", "tuple<", "loc("]) * rng.choice([50, 100_000])
    else:
        sigil = token[0][0] if token[0][0] in "%@#" else ""
        new = rng.choice([t[0] for t in tokens if t[0].startswith(sigil)])
    if rng.random() < 0.5:
        return _TOKEN.sub(lambda other: new if other[0] == token[0] else other[0], text)
    return text[: token.start()] + new + text[token.end() :]
