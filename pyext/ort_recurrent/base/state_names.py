"""What the names of a model's inputs and outputs say about its state."""

import re

# Words that say which end of a state a tensor is, not which state.
_SIDES = {"in", "input", "out", "output"}
_EARLIER = {"init", "initial", "old", "past", "prev", "previous", "start"}
_LATER = {"final", "last", "new", "next", "present", "updated", "n"}
_TIMES = _EARLIER | _LATER

_STATES = {"c", "cache", "caches", "carry", "h", "hidden", "mem", "memory", "state", "states"}


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r":\d+$", "", name)).lower()
    spaced = re.sub(r"(?<![a-z])([hc])[0n](?![a-z])", r"\1 ", spaced)
    spaced = re.sub(r"(?<=\d)[io]$", lambda end: {"i": " in", "o": " out"}[end[0]], spaced)
    return re.findall(r"[a-z]+|\d+", spaced)


def _without(name: str, words: set[str]) -> list[str]:
    return [word for word in _words(name) if word not in words]


def name_stem(name: str) -> tuple[str, ...]:
    """Return a name's words, less those that only say which end of a state it is.

    Each of "h1_in", "h1i", "newH1", "h01" and "hn1" gives ("h", "1").
    """
    return tuple(_without(name, _SIDES | _TIMES))


def likeness(state: str, output: str) -> int:
    """Return how clearly the names say that the output is the input's next value; 0 if they do not.

    So `last` goes with `last_out` before `next`, and `prev` with `next` before `output`.
    """
    stem = name_stem(state)
    if stem != name_stem(output):
        return 0
    has_time = not _TIMES.isdisjoint(_words(state))
    if has_time and _without(state, _SIDES) == _without(output, _SIDES):
        return 3
    if any(word.isalpha() for word in stem) or (has_time and not _TIMES.isdisjoint(_words(output))):
        return 2
    return int(not _EARLIER.isdisjoint(_words(state)))


def names_match(state: str, output: str) -> bool:
    """Return whether the names say that the output is the input's next value."""
    return likeness(state, output) > 0


def are_numbered_alike(state: str, output: str) -> bool:
    """Return whether the names share their number, as `input_1` and `output_1` do."""
    return bool(name_stem(state)) and name_stem(state) == name_stem(output)


def number_in(name: str) -> int | None:
    """Return the number of a name that has nothing else to it, such as `input_1`."""
    words = _without(name, _SIDES)
    return int(words[0][:9]) if len(words) == 1 and words[0].isdecimal() else None


def sounds_like_state(name: str) -> bool:
    """Return whether the name has a word such as `cache`, `hidden` or `past`."""
    return not (_STATES | {"past", "prev", "previous", "present"}).isdisjoint(_words(name))
