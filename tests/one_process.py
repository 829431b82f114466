"""The tests that ``on_ranks.py`` skips, since what they assert is true of one process only."""

from fnmatch import fnmatch

# A reason, and the beginnings of the tests' names under tests/.
_ALONE = {
    "it is about back ends, plans or programs, and not about arrays": """
        cli/ compute/ logic/ plan/ testing/ ranks/test_ test_
    """,
}


def reason_to_stay_alone(test):
    name = test.removeprefix("tests/")
    for reason, patterns in _ALONE.items():
        if any(fnmatch(name, f"{pattern}*") for pattern in patterns.split()):
            return reason
    return None
