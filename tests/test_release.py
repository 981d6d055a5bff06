"""A program written against a release keeps working. released_names.txt lists what they had."""

import re
from pathlib import Path

import pytest
from test_public_names import public_names

RELEASED = Path(__file__).with_name("released_names.txt").read_text().splitlines()


def parse(line):
    """A name, its arguments in order, and its keyword arguments, each with its default."""
    name, _, rest = line.partition("(")
    given = re.findall(r"(?:[^,(\[]|\([^)]*\)|\[[^\]]*\])+", rest.removesuffix(")"))
    given = [one.strip() for one in given]
    split = given.index("*") if "*" in given else len(given)
    ordered = [one for one in given[:split] if not one.startswith("**")]
    return name, ordered, set(given) - {*ordered, "*"}


def fits(old, new):
    """An argument that was required may have gained a default."""
    return new == old or ("=" not in old and new.startswith(f"{old}="))


def broken(released, today):
    flags = {(*line.split()[:2], flag) for line in today for flag in line.split()[2:]}
    current = {}
    for name, *arguments in map(parse, today):
        current.setdefault(name, []).append(arguments)
    for line in released:
        if line.startswith("fastnn "):
            if not {(*line.split()[:2], flag) for flag in line.split()[2:]} <= flags:
                yield line
            continue
        name, ordered, keywords = parse(line)
        for now, named in current.get(name, ()):
            added = [one for one in (*now[len(ordered) :], *named) if not one.startswith("*")]
            if (
                len(now) >= len(ordered)
                and all(map(fits, ordered, now))
                and all(any(fits(old, new) for new in (*now, *named)) for old in keywords)
                and all("=" in one or one in keywords for one in added)
            ):
                break
        else:
            yield line


def test_every_released_name_argument_and_flag_remains():
    assert list(broken(RELEASED, list(public_names()))) == []


@pytest.mark.parametrize(
    "today",
    [
        "g(a, b=1, *, c=2)",
        "f(b=1, a=0, *, c=2)",
        "f(a, b=2, *, c=2)",
        "f(a, b=1)",
        "f(a, b=1, *, c=2, d)",
    ],
)
def test_the_guard_notices_a_break(today):
    assert list(broken(["f(a, b=1, *, c=2)"], [today]))
    assert not list(broken(["f(a, b=1, *, c=2)"], ["f(a=0, b=1, e=3, *, c=2, d=None)"]))
