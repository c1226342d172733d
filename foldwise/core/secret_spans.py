"""Where in a piece of text the secrets are: tokens of known formats, parts of URLs, and values beside their names."""

import re
from collections.abc import Iterable, Iterator

from foldwise.core.secret_names import (
    Suspicion,
    is_ordinary,
    is_secret_under,
    looks_random,
    suspicion_of,
    suspicion_of_key,
)

Span = tuple[int, int]

# Prefixes as in the rules of gitleaks, with looser lengths. Kaggle, W&B, Neptune, Groq and Discord are not in those.
_FORMATS = (
    r"(?:hf|api_org)_(?=\w*[A-Z])[A-Za-z\d]{30,}",  # Hugging Face
    r"KGAT_[A-Za-z\d]{20,}",  # Kaggle
    r"wandb_v1_\w{30,}",
    r"eyJhcGlfYWRkcmVzcyI6[A-Za-z\d+/]{20,}=*",  # Neptune: {"api_address": in base64
    r"gh[pousr]_[A-Za-z\d]{30,}",
    r"github_pat_\w{50,}",
    r"glpat-[\w-]{20,}",
    r"A[KS]IA(?=[A-Z]*\d)[A-Z\d]{16}",  # AWS. Without a digit it may be a peptide
    r"AIza[\w-]{35}",  # Google
    r"sk-(?:ant|proj|svcacct|admin|or)-[\w-]{30,}",  # Anthropic, OpenAI, OpenRouter
    r"sk-[A-Za-z\d]{32,}",
    r"gsk_[A-Za-z\d]{40,}",  # Groq
    r"xox[abeprs]-\d[A-Za-z\d-]{20,}",  # Slack
    r"dapi[a-f\d]{32}",  # Databricks
    r"pypi-AgE[\w-]{50,}",
    r"eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{10,}",  # a JSON web token
)
_TOKENS = (
    re.compile(rf"(?<![A-Za-z\d_])({'|'.join(_FORMATS)})(?![A-Za-z\d_])", re.ASCII),
    re.compile(r"(?<!\d)(\d{8,10}:AA[\w-]{33})", re.ASCII),  # Telegram
    re.compile(
        r"(?:hooks\.slack\.com/(?:services|workflows|triggers)|discord(?:app)?\.com/api/webhooks)/([\w/-]{20,})"
    ),
    re.compile(r"(-----BEGIN[ A-Z]*PRIVATE KEY-----[\w\s+/=\\:,-]*?-----END[ A-Z]*PRIVATE KEY-----)"),
)

_WITH_A_SLASH = r"(?!\d+/|[{$%<])[^\s'\"@]{1,256}"  # but no port, as in host:8080/model@v2
_URL_USER = re.compile(rf"(https?)?://([^/\s:@'\"\[]*)(?::([^/\s'\"]*|{_WITH_A_SLASH}))?@")
_URL_QUERY = re.compile(r"[?&]([\w-]{1,64})=([^\s&#'\"]+)")
_SIGNS_A_URL = re.compile(r"token|auth|sig|(x-\w+-)?signature", re.IGNORECASE)

_NAME = r"(?<![\w-])(?P<name>[\w-]{1,64})"
_IS = r"""["']?\]?(?:: ?str)?[ \t]*[:=][ \t]*"""
_QUOTED = r"""(?P<quote>["'])(?P<value>(?:(?!(?P=quote)).){1,4096})(?P=quote)"""
_BARE = r"""(?P<value>[^\s"'=(\[{-][^\s"',;&)]{0,4096})"""
_FLAG = r"(?<![\w-])(?P<name>--[\w-]{1,64}) (?!(?:to|and|or|is|in|if|for|with)\b)"
_IN_A_SENTENCE = re.compile(_NAME + "(?:: | = | is )")
# As in a header or in YAML, where a name and its value have a line or a pair of quotes to themselves.
_FIELD = re.compile(rf"""(?:^[ \t]*|["']){_NAME}(?:: | = )(?=\S+[ \t]*(?:$|["']))""", re.MULTILINE)
# A name, the value that may follow it, and the most that this proves: a prompt may well speak of a password.
_BESIDE_A_NAME = (
    (re.compile(_NAME + _IS), re.compile(_QUOTED), Suspicion.PASSWORD),
    (re.compile(_NAME + "="), re.compile(_BARE), Suspicion.PASSWORD),
    (re.compile(_FLAG), re.compile(_QUOTED), Suspicion.PASSWORD),
    (re.compile(_FLAG), re.compile(_BARE), Suspicion.PASSWORD),
    (re.compile(_NAME + r"""["'], ?"""), re.compile(_QUOTED), Suspicion.IF_NO_WORD),
    (_FIELD, re.compile(_BARE), Suspicion.IF_NO_WORD),
    (_IN_A_SENTENCE, re.compile(_BARE), Suspicion.IF_RANDOM),
)
_NEXT_WORD = re.compile(rf"""{_NAME} (?=["']?{_BARE})""")
_COLLECTION = re.compile(rf"{_NAME}{_IS}[\[{{(]")
_TO_THE_BRACKET = re.compile(r"[^\]})\n]{0,4096}")
_ITEM = re.compile(rf"""(?:["'](?P<name>[^"']*)["']: ?)?{_QUOTED}""")
_AFTER_A_WORD = re.compile(rf"""(?:\b[Ll]ogin\(|\bBearer | (?:-u|--user) [\w.@-]+:)["']?{_BARE}""")
_AFTER_LOGIN = re.compile(rf"""\b[Ll]ogin(?: --\w+)* ["']?{_BARE}""")
_SPEAKS_OF_A_SECRET = re.compile(
    r"(?<![a-z])(key|token|secret|password|credential|login|wandb|api|kaggle(?![/.]))s?(?![a-z])", re.IGNORECASE
)
_LONG_WORD = re.compile(r"(?<![\w/.+-])[\w/+-]{20,}=*")
_BEFORE_A_CHECKSUM = re.compile(r"(commit|revision|sha\d*|md5|checksum|hash)\W*$", re.IGNORECASE)
_SCHEME = re.compile(r"(?:Bearer|Basic|Token)(?: |$)", re.IGNORECASE)
_HINT = re.compile(r"key|token|secret|pass|pw|cred|auth|login|bearer|curl|api|_pat|wandb", re.IGNORECASE)
_CODE = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*[(\[].*|(cfg|self|os|args)\.\w+")
_LONGEST_PATH = 1000


def secret_spans(text: str, suspicion: Suspicion = Suspicion.NONE) -> list[Span]:
    """In order. `suspicion` is that of the name under which the whole text stands."""
    whole = _whole(text, 0, suspicion)
    if whole:
        return whole
    spans = [*_tokens(text), *_in_urls(text)]
    if _HINT.search(text):
        spans += _beside_names(text)
    return sorted(spans)


def spans_in_sentences(text: str) -> list[Span]:
    """`the password is hunter123`. Only for text that people read: in a string it may be a prompt or a sample."""
    if not _HINT.search(text):
        return []
    return list(_values_after(_IN_A_SENTENCE, re.compile(_BARE), Suspicion.IF_NO_WORD, text))


def spans_in_remark(remark: str, nearby: str) -> list[Span]:
    """People keep a spare key in a comment or a docstring, which nothing runs, so less evidence will do."""
    spans = spans_in_sentences(remark)
    if not _SPEAKS_OF_A_SECRET.search(nearby):
        return spans
    for found in _LONG_WORD.finditer(remark):
        is_a_path = found[0].startswith("/") or is_in_a_path(remark, found.span())
        if looks_random(found[0]) and not is_a_path and not _BEFORE_A_CHECKSUM.search(remark[: found.start()]):
            spans.append(found.span())
    return spans


def replaced(text: str, spans: Iterable[Span], replacement: str) -> str:
    pieces = []
    done = 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], replacement]
        done = max(done, end)
    return "".join(pieces) + text[done:]


def is_in_a_path(text: str, span: Span) -> bool:
    """Whether the span is part of a file's path or name. A URL is none."""
    start, end = span
    before = re.split(r"[^\w./\\~:@-]", text[max(start - _LONGEST_PATH, 0) : start])[-1]
    if "://" in before and not before.startswith(("s3:", "gs:", "file:")):
        return False
    in_a_folder = re.search(r"[/\\][\w.-]*$", before)
    leads_on = re.match(r"[\w.-]*(/|\\\w|\.[a-z]\w{1,6}\b)", text[end : end + _LONGEST_PATH])
    return bool(in_a_folder or leads_on)


def _whole(value: str, start: int, suspicion: Suspicion) -> list[Span]:
    """The span of a value that is a secret as a whole, less the scheme of an Authorization header."""
    if not suspicion:
        return []
    scheme = _SCHEME.match(value)
    skipped = scheme.end() if scheme else 0
    if is_secret_under(suspicion, value[skipped:]):
        return [(start + skipped, start + len(value))]
    return []


def _tokens(text: str) -> Iterator[Span]:
    for pattern in _TOKENS:
        for found in pattern.finditer(text):
            yield found.span(1)


def _in_urls(text: str) -> Iterator[Span]:
    for found in _URL_QUERY.finditer(text):
        name, value = found.groups()
        suspicion = Suspicion.ALWAYS if _SIGNS_A_URL.fullmatch(name) else suspicion_of(name)
        yield from _whole(value, found.start(2), suspicion)
    for found in _URL_USER.finditer(text):
        is_web, user, password = found.groups()
        stands_alone = is_web and not password and not is_ordinary(user)
        if stands_alone or looks_random(user):
            yield from _whole(user, found.start(2), Suspicion.ALWAYS)
        if password:
            yield from _whole(password, found.start(3), Suspicion.PASSWORD)


def _values_after(names: re.Pattern[str], values: re.Pattern[str], at_most: Suspicion, text: str) -> Iterator[Span]:
    done = 0
    for name in names.finditer(text):
        suspicion = min(suspicion_of_key(name["name"]), at_most)
        if not suspicion or name.start() < done:
            continue
        found = values.match(text, name.end())
        if found and not _CODE.fullmatch(found["value"]):
            done = found.end()
            yield from _whole(found["value"], found.start("value"), suspicion)


def _beside_names(text: str) -> Iterator[Span]:
    for names, values, at_most in _BESIDE_A_NAME:
        yield from _values_after(names, values, at_most, text)
    for found in _NEXT_WORD.finditer(text):  # aws configure set aws_secret_access_key ...
        if suspicion_of(found["name"]) >= Suspicion.ALWAYS:
            yield from _whole(found["value"], found.start("value"), Suspicion.IF_RANDOM)
    for found in _COLLECTION.finditer(text):
        inherited = suspicion_of(found["name"])
        if not inherited:
            continue
        items = _TO_THE_BRACKET.match(text, found.end())
        assert items
        for item in _ITEM.finditer(text, *items.span()):
            suspicion = suspicion_of_key(item["name"] or "", found["name"], inherited)
            yield from _whole(item["value"], item.start("value"), suspicion)
    for pattern, suspicion in ((_AFTER_A_WORD, Suspicion.IF_NO_WORD), (_AFTER_LOGIN, Suspicion.IF_RANDOM)):
        for found in pattern.finditer(text):
            if "=" not in found["value"].rstrip("="):
                yield from _whole(found["value"], found.start("value"), suspicion)
