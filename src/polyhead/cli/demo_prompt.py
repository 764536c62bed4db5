"""Prints the prompt of `make demo`: a made-up logbook with one unusual entry, and a question about it."""

import itertools

_DAYS = 110
_UNUSUAL_DAY = 61
_WEATHER = [
    "The morning was clear and the sea lay flat.",
    "Fog covered the bay until noon.",
    "A cold wind blew from the north all day.",
    "Light rain fell from dawn to dusk.",
    "Clouds gathered in the west but no rain came.",
    "The sun was warm and the tide was very low.",
    "A heavy swell broke on the rocks below the tower.",
]
_WORK = [
    "I cleaned the great lens and polished the brass.",
    "I carried oil up the stairs and trimmed the wicks.",
    "I painted the railing of the gallery.",
    "I wound the clockwork and greased its wheels.",
    "I mended the fence and weeded the garden.",
]
_SHIPS = [
    "Two fishing boats passed on their way to the harbour.",
    "The mail boat went by in the afternoon.",
    "A steamer loaded with timber passed far out at sea.",
]
_UNUSUAL = (
    "Today something wonderful happened. I rescued a young seal that was tangled in a fishing net on the "
    "beach. I cut the net with my knife and named the seal Biscuit."
)
_QUESTION = "What animal did the lighthouse keeper rescue, and what did he name it?"


def demo_prompt() -> str:
    routine = zip(*map(itertools.cycle, (_WEATHER, _WORK, _SHIPS)), strict=False)
    entries = [
        f"Day {day}. {_UNUSUAL if day == _UNUSUAL_DAY else ' '.join(sentences)}"
        for day, sentences in zip(range(1, _DAYS + 1), routine, strict=False)
    ]
    return "\n".join(["Here is the logbook of a lighthouse keeper.", "", *entries, "", _QUESTION])


if __name__ == "__main__":
    print(demo_prompt(), end="")
