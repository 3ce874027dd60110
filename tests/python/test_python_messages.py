"""The library's errors name Python's calls, and leave the user's own text as it is."""

import re
from pathlib import Path

import numpy as np
import pytest

import kvstore
from expecting import fails
from kvstore._errors import from_library

ROOT = Path(__file__).parents[2]
# Python calls nothing in these, and has its own arrays.
OTHER_INTERFACES = {"c_api", "compat", "ndarray", "ps"}
# These are about the user's own C or C++ code: a callback, a van or a plug-in.
ABOUT_CPP_CODE = re.compile(
    r"^(OnComplete|InterruptScope) got|Give AddVan both|its Listen return|KVStore(Plugin|Upd)"
)


def public_names():
    """The classes, functions and constants that the C++ headers declare."""
    code = "".join(file.read_text() for file in ROOT.glob("include/kvstore/*.h"))
    code = re.sub(r"//.*|/\*(?s:.*?)\*/", "", code)
    return {
        *re.findall(r"\b(?:class|struct) (?:KVSTORE_API )?([A-Z]\w+)", code),
        *re.findall(r"\b([A-Z][a-z]\w*)\(", code),
        *re.findall(r"\bk[A-Z]\w+", code),
    }


def messages_in(code):
    """Adjacent literals are one message."""
    literal = r'"((?:[^"\\\n]|\\.)*)"'
    tokens = re.finditer(rf"//.*|#include.*|'(?:\\.|[^'\\\n])'|((?:{literal}\s*)+)", code)
    return ["".join(re.findall(literal, token[1])) for token in tokens if token[1]]


def cpp_spellings(message, names):
    text = str(from_library(kvstore.ErrorCode.INVALID_ARGUMENT, message))
    # A literal can start in mid-message. One plain word that starts a sentence is English.
    text = re.sub(r"(^\s*|\. )[A-Z][a-z]+ (?!got )", " ", text)
    words = [word for word in re.findall(r"[\w-]+", text) if word in names]
    return words + re.findall(r"\b(?!std)\w+::[A-Za-z]\w*|\{\.\w+|\bnullptr\b", text)


def test_no_message_keeps_a_cpp_spelling():
    names = public_names()
    messages = [
        (file.name, message)
        for file in (ROOT / "src").rglob("*")
        if file.suffix in (".cc", ".h")
        if file.relative_to(ROOT / "src").parts[0] not in OTHER_INTERFACES
        for message in messages_in(file.read_text())
        if not ABOUT_CPP_CODE.search(message)
    ]
    assert any("SetOptimizer" in message for _, message in messages)
    left = [(file, text, found) for file, text in messages if (found := cpp_spellings(text, names))]
    assert left == [], "Add the Python spellings to python/kvstore/_errors.py"


@pytest.mark.parametrize(
    "spelling", ["SetLearningRate", "Allocate", "ReduceOp::kMax", "{.keep = 1}"]
)
def test_a_new_cpp_spelling_would_be_found(spelling):
    (message,) = messages_in(f'return Invalid("it is wrong. Use "\n  "{spelling} first.");  // "x"')
    assert cpp_spellings(message, public_names())


@pytest.mark.parametrize("key", ["w", "Init", "it's SetOptimizer. Call Init"])
def test_calls_are_pythons_and_the_key_is_unchanged(local, key):
    local.init(key, np.zeros(1))
    with fails("FAILED_PRECONDITION", f"^key '{key}' has no optimizer.* Call set_optimizer first"):
        local.set_learning_rate(0.1, key=key)
    with fails("INVALID_ARGUMENT", f"^key '{key}' exists as .*, but init got"):
        local.init(key, np.zeros(2))


def test_options_are_pythons_and_paths_and_english_are_unchanged(local, tmp_path):
    local.set_optimizer("sgd", lr=1)
    local.init("w", np.zeros(1))
    local.push("w", np.full(1, np.nan))
    with pytest.raises(kvstore.Error, match=r"\. Load that one, .* pass allow_nan=True\.$"):
        local.save(tmp_path / "nan")
    with fails("NOT_FOUND", re.escape(f"'{tmp_path}/the Load of Init")):
        local.load(tmp_path / "the Load of Init")


def test_an_updaters_exception_is_unchanged():
    def refuse(_):
        raise ValueError("call SetOptimizer or Init")

    updaters = {"strict": kvstore.Updater(print, check=refuse), "broken": kvstore.Updater(refuse)}
    with fails("ABORTED", "ValueError: call SetOptimizer or Init"):
        kv = kvstore.create("local", updaters=updaters)
        with fails("INVALID_ARGUMENT", "ValueError: call SetOptimizer or Init"):
            kv.set_optimizer("strict")
        kv.set_optimizer("broken")
        kv.init("w", np.zeros(1))
        with kv:
            kv.push("w", np.ones(1)).wait()
