"""Whether a value is a secret, by the name that it stands under and by how it looks."""

import enum
import functools
import re
from collections.abc import Iterable, Iterator


class Suspicion(enum.IntEnum):
    """Which values are secrets under a name."""

    NONE = 0  # sort_key, pad_token, revision
    IF_RANDOM = 1  # key, response_token: only a long random string
    IF_NO_WORD = 2  # auth, pw: whatever is no word
    ALWAYS = 3  # hf_token: whatever is no path
    PASSWORD = 4  # db_password: also what has a slash in it


_SERVICE = (
    "anthropic|aws|azure|clearml|cohere|comet|dagshub|deepseek|discord|gemini|gh|github|gitlab|groq|hf|hugging_?face"
    "|kaggle|mistral|mlflow|neptune|ngrok|openai|openrouter|roboflow|slack|swanlab|telegram|wandb"
)
_PASSWORD = re.compile(r"(password|passwd|passphrase|_pwd)$|(^|_)(db|ftp|mysql|smtp|ssh|user)_pass$")
_ALWAYS = re.compile(
    r"(^|_)(secrets?|credentials?|creds|authorization|access_key_id"
    rf"|({_SERVICE}|api|access|secret|auth)_?(key|token)s?|({_SERVICE})_(api|pat|bot_token)"
    r"|(refresh|bearer|security|hub)_?tokens?)$"
)
_IF_NO_WORD = re.compile(r"(^|_)(auth|passwords|pwd?|s3_key)$")
# In machine learning these are more often a word of the vocabulary or a column.
_AMBIGUOUS = re.compile(r"(^|_)(token|(private|account|license)_?keys?|(session|bot)_?tokens?)$")
_IF_RANDOM = re.compile(rf"(^|_)(key|token|secret|password|credentials?)(_|$)|^(my_)?({_SERVICE}|keys|tokens)$")
_ABOUT_A_SECRET = re.compile(r"(use|has|is|num|n)_")
# Words that tell one key from another: hf_token_write, api_key_2.
_QUALIFIER = re.compile(r"_(read|write|ro|rw|old|new|dev|prod|backup|personal|work|value|list)(?=_|$)|_?\d+$")
_OF_DATA = re.compile(
    r"(^|_)(pad|[be]os|unk|sep|cls|mask|start|end|stop|special|class|image|placeholder"
    r"|cache|sort|label|row|sample|group|split|public|hash|sha\d*|md5|checksum|digest|revision|commit|ids?)(_|$)"
)
_TABLE = re.compile(
    r"(^|_)(df|row|col(umn)?s|dtypes?|labels?|label2id|classes|map|mapping|rename|astype|agg|assign|fill(na)?"
    r"|encoders?|features?|prompts?)(_|$)"
)
_SETTINGS = re.compile(r"(^|_)(cfg|config|settings|args|env|environ)$")
_BESIDE_A_SECRET = re.compile(
    r"(^|_)(user|username|login|email|name|host|port|region|bucket|project|entity|database|type|path|file)$"
)

_PLACEHOLDER = re.compile(r"<.*>|\[.*\]|\{.*\}|\$\{\w+\}|\$\(.*|\$[A-Z_]+|%(\(\w+\))?s|%\w+%", re.DOTALL)
_SWITCHES = {"0", "1", "true", "false", "yes", "no", "none", "null", "auto", "default", "anonymous", "empty"}
_WORDS = re.compile(r"[A-Z]?[a-z]*\d*([ _.-][A-Z]?[a-z]*\d*)*")
_LONGEST_WORDS = 19
_NO_WORD = re.compile(r"(?=.*[\d!@#$%&*])(?=.*[A-Za-z\d])[!-~]{8,}|(?=.*[a-z])[\w.:/+=-]{20,}", re.ASCII)
_UUID = re.compile(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}")
_HEXADECIMAL = re.compile(r"[\da-f]{32,}")
_ROOTED_PATH = re.compile(r"(~|\.\.?|[A-Za-z]:)?[/\\][\w ./\\-]*|(s3|gs|file)://[^?@]*")
_RELATIVE_PATH = re.compile(
    r"[a-z\d_.-]+(/[a-z\d_.-]*)+"
    r"|[\w ./\\~-]*\.(json|ya?ml|toml|ini|cfg|env|txt|pem|key|netrc|csv|parquet|zip|pth?|npy)"
)
_BASE64 = re.compile(r"[A-Za-z\d+/]{40,}=*|[A-Za-z\d+/]{20,}=+")


@functools.lru_cache(maxsize=4096)
def suspicion_of(name: str) -> Suspicion:
    if name == "--token":  # of a command, so no word of a vocabulary
        return Suspicion.IF_NO_WORD
    name = _plain(name)
    if _ABOUT_A_SECRET.match(name) and (_PASSWORD.search(name) or _ALWAYS.search(name)):
        return Suspicion.IF_NO_WORD
    if _PASSWORD.search(name):
        return Suspicion.PASSWORD
    if _ALWAYS.search(name):
        return Suspicion.ALWAYS
    if _OF_DATA.search(name):
        return Suspicion.NONE
    if _IF_NO_WORD.search(name):
        return Suspicion.IF_NO_WORD
    if _IF_RANDOM.search(name) or _AMBIGUOUS.search(name):
        return Suspicion.IF_RANDOM
    return Suspicion.NONE


def suspicion_of_key(key: str, holder: str = "", inherited: Suspicion = Suspicion.NONE) -> Suspicion:
    """For an item of the dict, table or call named `holder`, which is itself under the suspicion `inherited`."""
    own = suspicion_of(key)
    if not own and not inherited:
        return own
    among_data = holder and not _SETTINGS.search(_snake_case(holder))
    if among_data and key.lower() in ("secret", "credential", "credentials"):  # it may be a column
        own = Suspicion.IF_RANDOM
    elif key.lower() == "secret" or is_a_table(holder):
        own = min(own, Suspicion.IF_NO_WORD)
    if _BESIDE_A_SECRET.search(_snake_case(key)):
        return own
    return max(own, inherited)


def suspicions_in_command(words: Iterable[str]) -> Iterator[Suspicion]:
    """For each item of a list that may be a command's arguments, by the items before it."""
    previous = ""
    after_login = False
    for word in words:
        if word.startswith("--"):
            yield Suspicion.NONE
        elif previous.startswith("--") and suspicion_of(previous):
            yield suspicion_of(previous)
        elif after_login or (previous.isidentifier() and suspicion_of(previous) >= Suspicion.ALWAYS):
            yield Suspicion.IF_RANDOM
        else:
            yield Suspicion.NONE
        after_login = word == "login" or (after_login and word.startswith("--"))
        previous = word


def is_a_table(name: str) -> bool:
    """Whether the keys of this dict, or the keywords of this call, are columns or labels."""
    return bool(_TABLE.search(_snake_case(name)))


def is_secret_name(name: str) -> bool:
    """Whether a value under this name may be a secret."""
    suspicion = suspicion_of(name)
    return suspicion >= Suspicion.IF_NO_WORD or bool(suspicion and _AMBIGUOUS.search(_plain(name)))


def is_secret_under(suspicion: Suspicion, text: str) -> bool:
    if not suspicion or not text.strip() or _is_no_secret(text, suspicion):
        return False
    if suspicion >= Suspicion.ALWAYS or looks_random(text):
        return True
    return suspicion is Suspicion.IF_NO_WORD and bool(_NO_WORD.fullmatch(text))


def is_ordinary(text: str) -> bool:
    """Whether it could as well be a word, a folder or a model: `kaggle`, `titanic_2024`, `resnet50`."""
    return len(text) <= _LONGEST_WORDS and bool(_WORDS.fullmatch(text))


def looks_random(text: str) -> bool:
    if not re.fullmatch(r"[\w.:/+=-]{20,}", text, re.ASCII):
        return False
    if "/" in text and (text.islower() or not _BASE64.fullmatch(text)):  # a path, a URL or a Hub id
        return False
    if _UUID.fullmatch(text):
        return True
    for run in re.findall(r"[A-Za-z\d+/]{16,}", text):
        if len(run) < 20 and len(text) < 32:  # ConvNeXtV2Base384_ft
            continue
        changes_often = len(re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", run)) > len(run) / 5
        in_camel_case = len("".join(re.findall(r"[A-Z][a-z]{2,}", run))) > len(run) * 0.7
        is_a_path = "/" in run and len("".join(re.findall(r"(?:^|/)[A-Z]?[a-z]{2,}", run))) > len(run) / 2
        if _HEXADECIMAL.fullmatch(run) or (changes_often and not in_camel_case and not is_a_path):
            return True
    return False


def _is_no_secret(text: str, suspicion: Suspicion) -> bool:
    if text.lower() in _SWITCHES or _PLACEHOLDER.fullmatch(text):
        return True
    names_a_secret = re.fullmatch(r"[A-Z]+([_-][A-Z]+)+", text) and is_secret_name(text)  # HF_TOKEN, B-PASSWORD
    if names_a_secret:
        return True
    if _BASE64.fullmatch(text) and looks_random(text):  # one AWS key in 64 starts with a slash
        return False
    if _ROOTED_PATH.fullmatch(text):
        return True
    return suspicion is not Suspicion.PASSWORD and bool(_RELATIVE_PATH.fullmatch(text))


def _plain(name: str) -> str:
    return _QUALIFIER.sub("", _snake_case(name))


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower().strip("_")
