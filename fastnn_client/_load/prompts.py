"""Load for a language model, at chosen lengths of prompt and answer."""

import random
from collections.abc import Iterable

from fastnn_client._protocol.spec import ModelSpec
from fastnn_client._reports.load_report import Level

# Each is one token in the usual vocabularies.
_WORDS = (
    "time year people way day man thing woman life child world school state family group country "
    "problem hand part place case week company system question work number night point home water "
    "room mother area money story fact month book eye job word business side kind head house "
    "service friend father power hour game line end member law car city name team minute idea"
)
_MOST_WORDS = 5_000_000
_LEAST_LENGTH = ("min_tokens", "min_length")
_TOLERANCE = 0.1


def made_up_prompts(tokens: int, most: int) -> list[str]:
    """Seeded random words, so that no two prompts share a beginning for a server to cache."""
    generator, words = random.Random(tokens), _WORDS.split()
    count = min(most, _MOST_WORDS // tokens)
    return [" ".join(generator.choices(words, k=tokens)) for _ in range(count)]


def least_length_option(spec: ModelSpec) -> str | None:
    """The option that keeps this model from ending an answer early, if it may have one."""
    names = [declared.name for declared in spec.inputs]
    if "sampling_parameters" in names:
        return "min_tokens"
    return next((name for name in names if name.endswith(_LEAST_LENGTH)), None)


def length_notes(levels: Iterable[Level], prompt: int | None, answer: int | None) -> list[str]:
    """Where the lengths that the model counted are not those asked for, or are unknown."""
    notes = []
    for kind, asked in ("prompt", prompt), ("answer", answer):
        counted = [mean for level in levels if (mean := getattr(level, f"{kind}_tokens"))]
        if asked and not counted:
            notes.append(f"The model counts no tokens, so its {kind}s may not have had {asked:,}.")
        elif asked and abs((mean := sum(counted) / len(counted)) - asked) > 1 + _TOLERANCE * asked:
            notes.append(f"The {kind}s had {mean:,.0f} tokens on average, not {asked:,}.")
    return notes
