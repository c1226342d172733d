"""Whether a value is a secret, by the name that it stands under and by how it looks."""

import enum
import functools
import re


class Suspicion(enum.IntEnum):
    """Which values are secrets under a name."""

    NONE = 0  # sort_key, pad_token, revision
    IF_RANDOM = 1  # key: only a long random string
    IF_NO_WORD = 2  # token: whatever is no word
    ALWAYS = 3  # hf_token, db_password


_SERVICE = (
    "anthropic|aws|azure|clearml|cohere|comet|dagshub|deepseek|discord|gemini|gh|github|gitlab|groq|hf|hugging_?face"
    "|kaggle|mistral|mlflow|neptune|ngrok|openai|openrouter|roboflow|slack|swanlab|telegram|wandb"
)
_ALWAYS = re.compile(
    r"(password|passwd|passphrase)$"
    r"|(^|_)(secrets?|pwd|credentials?|creds|authorization|access_key_id|(db|ftp|mysql|smtp|ssh|user)_pass"
    rf"|({_SERVICE}|api|access|secret|auth)_?(key|token)s?|({_SERVICE})_(api|pat)"
    r"|(private|account|license)_?keys?|(session|refresh|bearer|security|hub|bot)_?tokens?)$"
)
_IF_NO_WORD = re.compile(r"(^|_)(token|auth|passwords|pw|s3_key)$")
_IF_RANDOM = re.compile(rf"(^|_)(key|token|secret|password|credentials?)(_|$)|^(my_)?({_SERVICE})$")
# Words that tell one key from another: hf_token_write, api_key_2.
_QUALIFIER = re.compile(r"_(read|write|ro|rw|old|new|dev|prod|backup|personal|work|value|list)(?=_|$)|_?\d+$")
_OF_DATA = re.compile(
    r"(^|_)(pad|[be]os|unk|sep|cls|mask|start|end|stop|special|class|image|placeholder"
    r"|cache|sort|label|row|sample|group|split|public|hash|sha\d*|md5|checksum|digest|revision|commit|ids?)(_|$)"
)
_TABLE = re.compile(
    r"(^|_)(df|row|col(umn)?s|dtypes?|labels?|label2id|classes|map|mapping|rename|astype|agg|assign|fillna)(_|$)"
)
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
_PATH = re.compile(
    r"(~|\.\.?|[A-Za-z]:)?[/\\][\w ./\\-]*|(s3|gs|file)://[^?@]*|[a-z\d_.-]+(/[a-z\d_.-]*)+"
    r"|[\w ./\\~-]*\.(json|ya?ml|toml|ini|cfg|env|txt|pem|key|netrc|csv|parquet|zip|pth?|npy)"
)
_BASE64 = re.compile(r"[A-Za-z\d+/]{40,}=*")


@functools.lru_cache(maxsize=4096)
def suspicion_of(name: str) -> Suspicion:
    name = _QUALIFIER.sub("", _snake_case(name))
    if _ALWAYS.search(name):
        return Suspicion.ALWAYS
    if _OF_DATA.search(name):
        return Suspicion.NONE
    if _IF_NO_WORD.search(name):
        return Suspicion.IF_NO_WORD
    if _IF_RANDOM.search(name):
        return Suspicion.IF_RANDOM
    return Suspicion.NONE


def suspicion_of_key(key: str, holder: str = "", inherited: Suspicion = Suspicion.NONE) -> Suspicion:
    """For an item of the dict, table or call named `holder`, which is itself under the suspicion `inherited`."""
    own = suspicion_of(key)
    if not own and not inherited:
        return own
    may_be_a_column = key.lower() == "secret" or (own and _TABLE.search(_snake_case(holder)))
    if may_be_a_column:
        own = min(own, Suspicion.IF_NO_WORD)
    if _BESIDE_A_SECRET.search(_snake_case(key)):
        return own
    return max(own, inherited)


def is_secret_name(name: str) -> bool:
    """Whether a value under this name may be a secret."""
    return suspicion_of(name) >= Suspicion.IF_NO_WORD


def is_secret_under(suspicion: Suspicion, text: str) -> bool:
    if not suspicion or not text.strip() or _is_no_secret(text):
        return False
    if suspicion is Suspicion.ALWAYS or looks_random(text):
        return True
    return suspicion is Suspicion.IF_NO_WORD and bool(_NO_WORD.fullmatch(text))


def is_ordinary(text: str) -> bool:
    """Whether it could as well be a word, a folder or a model: `kaggle`, `titanic_2024`, `resnet50`."""
    return len(text) <= _LONGEST_WORDS and bool(_WORDS.fullmatch(text))


def looks_random(text: str) -> bool:
    if not re.fullmatch(r"[\w.:/+=-]{16,}", text, re.ASCII) or "://" in text:
        return False
    if _UUID.fullmatch(text):
        return True
    for run in re.findall(r"[A-Za-z\d+/]{16,}", text):
        changes_often = len(re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", run)) > len(run) / 5
        in_camel_case = len("".join(re.findall(r"[A-Z][a-z]{2,}", run))) > len(run) * 0.75
        if _HEXADECIMAL.fullmatch(run) or (changes_often and not in_camel_case):
            return True
    return False


def _is_no_secret(text: str) -> bool:
    if text.lower() in _SWITCHES or _PLACEHOLDER.fullmatch(text):
        return True
    names_a_secret = re.fullmatch(r"[A-Z]+([_-][A-Z]+)+", text) and is_secret_name(text)  # HF_TOKEN, B-PASSWORD
    if names_a_secret:
        return True
    is_base64 = _BASE64.fullmatch(text) and looks_random(text)  # one AWS key in 64 starts with a slash
    return bool(_PATH.fullmatch(text)) and not is_base64


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower().strip("_")
