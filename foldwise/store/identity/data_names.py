"""What the name of a key, a folder or a file says about the data in it."""

import re

_PLACE_WORDS = frozenset(["folder", "dir", "directory", "path", "paths", "root", "file", "files", "shards"])
_OUTPUT_WORDS = frozenset(["cache", "tmp", "temp", "scratch", "out", "output", "logs", "save"])
_TRAINING_WORDS = frozenset(["pseudo", "label", "labels", "pl", "teacher", "distill", "ssl", "unlabeled", "unlabelled"])
_TEST_WORDS = frozenset(["test", "tests", "testing", "testset", "submission"])
_CACHE_WORDS = frozenset(["cache", "caches", "pycache", "tmp"])


def says_place(key: str) -> bool:
    return bool(_words_in(key) & _PLACE_WORDS)


def says_cache(name: str) -> bool:
    return bool(_words_in(name) & _CACHE_WORDS)


def names_test_data(key: str) -> bool:
    return says_test(key) and says_place(key)


def says_test(name: str) -> bool:
    lower = name.lower()
    if "train" in lower or ("test" not in lower and "submission" not in lower):  # quick, for 100,000 files
        return False
    words = _words_in(name)
    return bool(words & _TEST_WORDS) and not words & _TRAINING_WORDS  # the test set's pseudo-labels are trained on


def says_output(key: str) -> bool:
    words = _words_in(key)
    if not words & _OUTPUT_WORDS or words & {"hold", "held", "left"}:
        return False
    return "cache" in words or len(words) == 1 or says_place(key)


def _words_in(name: str) -> set[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return set(re.findall(r"[a-z]+", spaced.lower()))
