"""Which shapes are secrets, and what is left when they are blanked. Every token here is drawn at run time."""

import ast
import json
import os
import random
import string
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, call

import pytest

from foldwise.core.secret_literals import remember_secrets_in
from foldwise.core.secrets import blanked, holds_a_secret, masked, remember, scrub, without_remembered
from foldwise.store.secrets import blank_secrets, scrub_source

LETTERS = string.ascii_letters
ALNUM = string.ascii_letters + string.digits
HEX = "0123456789abcdef"


def made_up(seed):
    rng = random.Random(seed)

    def draw(alphabet, length):
        return "".join(rng.choices(alphabet, k=length))

    return {
        "HF": "hf_" + draw(LETTERS, 34),
        "GH": "ghp_" + draw(ALNUM, 36),
        "AWSID": "AKIA" + draw(string.ascii_uppercase, 15) + "7",
        "B64": "/" + draw(ALNUM, 20) + "/" + draw(ALNUM, 18),
        "OPENAI": "sk-proj-" + draw(ALNUM, 100),
        "KGAT": "KGAT_" + draw(HEX, 32),
        "BOT": draw("123456789", 10) + ":AA" + draw(ALNUM, 33),
        "HEX": draw(HEX, 40),
        "SHORT": draw(LETTERS, 5) + draw(string.digits, 2) + draw(LETTERS, 4),
        "WORD": draw(string.ascii_lowercase, 8),
        "PIN": draw("123456789", 8),
        "PEM": draw(ALNUM, 64),
    }


def filled(shape, secrets):
    for name, secret in secrets.items():
        shape = shape.replace(f"@{name}@", secret)
    return shape


def shown(secrets, text):
    return [name for name, secret in secrets.items() if secret in text]


def tree(source):
    return ast.dump(ast.parse(source))


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr("foldwise.core.secrets._known", set())


IN_VALUES = [
    'cfg.secrets = {"hf": "@WORD@", "more": {"wandb": "@HEX@"}}',
    'cfg.secrets = dict(hf="@WORD@")',
    'cfg.secrets = {}; cfg.secrets["db"] = "@WORD@"',
    'cfg.credentials = "me:@WORD@"',
    'cfg.credentials = {"user": "me", "key": "@WORD@", "file": "/kaggle/input/a.json"}',
    'cfg.kaggle = json.loads(\'{"username": "me", "key": "@HEX@"}\')',
    'cfg.credentials = \'{"username": "me", "key": "@HEX@"}\'; json.loads(cfg.credentials)',
    'cfg.api_keys = ["@WORD@", "@SHORT@"]',
    'cfg.neptune_key = "@WORD@"',
    'cfg.hf_token_write = "@WORD@"',
    'cfg.WandbKey2 = "@WORD@"',
    'cfg.aws_secret_access_key = "@B64@"',
    'cfg.someservice_key = "@HEX@"',
    'cfg.token = "@HEX@"',
    'cfg.bot_token, cfg.account_key, cfg.hf = "@BOT@", "@B64@", "@HEX@"',
    'cfg.db_password = "summer/rain-@WORD@"',
    'cfg.url = "postgresql://me:summer/@WORD@@db/x"',
    'cfg.keys, cfg.tokens = ["@HEX@", "@PEM@"], ["@B64@"]',
    'cfg.api_keys = []; cfg.api_keys += ["@HEX@"]; cfg.api_keys.append("@SHORT@")',
    'cfg.command = ["wandb", "login", "--relogin", "@HEX@"]',
    'cfg.command = "aws configure set aws_secret_access_key @B64@"',
    'cfg.command = ["aws", "configure", "set", "aws_secret_access_key", "@B64@"]',
    'cfg.yaml = "user: me\\npassword: @SHORT@\\n"',
    'cfg.llm = {"credentials": "@HEX@"}',
    "cfg.db_password = @PIN@",
    'cfg.hf_token = os.environ.get("NO_SUCH_VARIABLE", "@WORD@")',
    'cfg.hf_token = os.getenv("NO_SUCH_VARIABLE") or "@WORD@".strip()',
    'cfg.anything = ["@HF@", "@GH@", "@AWSID@", "@OPENAI@", "@KGAT@"]',
    'cfg.accounts = {"@HF@": "mine"}',
    'cfg.url = "https://example.org/a.zip?v=2&token=@WORD@&raw=1"',
    'cfg.url = "https://example.org/a.zip?X-Amz-Signature=@HEX@"',
    'cfg.url = "git+https://@SHORT@@example.org/me/repo.git"',
    'cfg.url = "https://@HEX@:x-oauth-basic@example.org/me/repo.git"',
    'cfg.url = "https://api.telegram.org/bot@BOT@/sendMessage"',
    'cfg.url = "https://hooks.slack.com/services/T0/B0/@HEX@"',
    'user = "me"; cfg.url = f"postgresql://{user}:@WORD@@db/{user!r:>4}"',
    'TOKEN = "@HEX@"; cfg.url = f"https://{TOKEN}@example.org/x?token={TOKEN}"',
    'cfg.url = "https://example.org/?token=" + "@WORD@"',
    'cfg.database = "host=db user=me password=@WORD@ port=1"',
    'cfg.headers = {"Authorization": "Bearer @WORD@"}',
    'KEY = "@HEX@"; cfg.headers = {"Authorization": "Bearer " + KEY}',
    'cfg.command = "tool --token @SHORT@ --epochs 3"',
    'cfg.command = "KAGGLE_KEY=@WORD@ kaggle datasets list"',
    'cfg.command = ["tool", "--api-key", "@WORD@", "--epochs", "3"]',
    "cfg.command = \"curl -H 'Authorization: Bearer @SHORT@' -u me:@HEX@ example.org\"",
    'cfg.pem = """-----BEGIN ' + 'PRIVATE KEY-----\n@PEM@\n-----END PRIVATE KEY-----"""',
]
IN_CODE = [
    'wandb.login(key="@HEX@")',
    'wandb.login("@HEX@", relogin=True)',
    'login("@HF@")',
    'mine = "@HEX@"\nwandb.login(key=mine)',
    'server.login("me", "@WORD@")',
    'os.environ["HF_TOKEN"] = "@WORD@"',
    'os.environ.setdefault("WANDB_API_KEY", "@WORD@")',
    'os.system("wandb login @HEX@")',
    'os.system(f"huggingface-cli login --token @HF@ --to {place}")',
    "print(f\"{os.getenv('HF_TOKEN', '@WORD@')}\")",
    'subprocess.run(\n    ["tool", "--password", "@WORD@"],  # é\n    check=True,\n)',
    'parser.add_argument("--api_key", default="@WORD@")',
    'é, hf_token = "é", ("@WORD@"\n    "@SHORT@")',
    'def load(name, api_key="@WORD@", *, password=b"@SHORT@"): pass',
    'def load():\n    """Use @HF@.\n\n    wandb key: @HEX@\n    """',
    "x = 1  # @HF@\r\ny = 2\r\n",
    "# my W&B key\n# @HEX@",
    "cfg.wandb_key = None  # @HEX@",
    '# cfg.secrets = {"hf": "@WORD@"}',
    '# wandb.login(key="@HEX@")',
    "# password: @SHORT@",
    "# the password is @SHORT@ for now",
    "# my kaggle api @HEX@",
    '"""my wandb key @HEX@"""',
    'cfg.wb = "@HEX@"\nwandb.login(key=cfg.wb)',
    'cfg = Config(wb="@HEX@")\nwandb.login(key=cfg.wb)',
    'class CFG:\n    wb = "@HEX@"\nwandb.login(key=CFG.wb)',
    'WB = "@HEX@"\nos.system(f"wandb login {WB}")',
    'cfg.wb = "@HEX@"\nos.system("wandb login " + cfg.wb)',
    'cfg.wb = "@HEX@"\nsubprocess.run([sys.executable, "-m", "wandb", "login", cfg.wb])',
    'T = "@HEX@"\nurl = f"https://{T}@example.org/a"',
    'connect(credentials=("me", "@WORD@"))',
]


@pytest.mark.parametrize("shape", IN_VALUES + IN_CODE)
def test_blanked_source_is_the_same_whatever_the_secret(shape):
    trees = set()
    for seed in range(5):
        secrets = made_up(seed)
        source = filled(shape, secrets)
        saved = scrub_source(source)
        assert not shown(secrets, saved)
        assert blank_secrets(saved) == saved == blank_secrets(source)
        trees.add(tree(saved))
    assert len(trees) == 1


def evaluated(source):
    cfg = SimpleNamespace()
    exec(source, {"cfg": cfg, "os": os, "json": json})
    return vars(cfg)


@pytest.mark.parametrize("shape", IN_VALUES)
def test_values_are_masked_and_count_the_same_whatever_the_secret(shape):
    one, other = made_up(1), made_up(2)
    values = evaluated(filled(shape, one))
    assert not shown(one, json.dumps(masked(values)))
    assert not shown(one, json.dumps([masked(value, key) for key, value in values.items()]))

    def counted(values):
        return {key: blanked(value, key) for key, value in values.items()}

    assert counted(values) == counted(evaluated(filled(shape, other)))
    assert counted(values) == counted(evaluated(scrub_source(filled(shape, one))))
    remember(values)
    assert not shown(one, scrub(repr(values)))


def test_which_names_are_secrets():
    secret = ["s3_access_key", "hf_token", "db_password", "neptune_api_token", "WANDB_API_KEY", "clientSecret"]
    plain = ["pad_token", "sort_key", "eos_token", "tokenizer", "max_tokens", "label_key", "key", "token_dictionary"]
    assert [name for name in secret + plain if masked("value", name) != "value"] == secret
    assert masked(["Yes", "##", "<extra_id_10>", CHECKSUM], "my_token") == ["Yes", "##", "<extra_id_10>", "***"]


def test_a_secret_counts_the_same_set_or_not_and_the_rest_still_counts():
    token = made_up(0)["HF"]
    assert {blanked(value, "hf_token") for value in (token, None, "", "<your token>", "~/token.txt")} == {""}
    assert blanked({"hf": token, "wandb": None}, "secrets") == blanked([token, token], "api_keys") == ""
    assert blanked({"api_key": None, "model": "a"}, "llm") == {"api_key": "", "model": "a"}
    assert blanked(f"https://{token}@host/v1.zip?token={token}&n=2") == "https://@host/v1.zip?token=&n=2"


CHECKSUM = made_up(9)["HEX"]
ORDINARY = [
    'cfg.pad_token, cfg.eos_token, cfg.start_token = "padding", "<|im_end|>", "extra_id_100"',
    'cfg.special_tokens = ["covid-19", "extra_id_100"]; cfg.token = "Yes"; cfg.token_pattern = r"(?u)\\b\\w+\\b"',
    'cfg.sort_key, cfg.label_key, cfg.key = "length", "target_2019_v2", "image"',
    'cfg.transform = dict(key="image", keys=["image", "label"], metric_key="val/f1_top5_macro_weighted")',
    'cfg.state_key = "backbone.layer4.2.conv3.weight"; cfg.arch_key = "EfficientNetV2SmallImageNet21k"',
    f'cfg.revision = cfg.sha1 = cfg.cache_key = "{CHECKSUM}"; cfg.bad_keys = ["{CHECKSUM}"]',
    f'cfg.url = "https://huggingface.co/a/b/resolve/{CHECKSUM}/model.bin?download=true"  # commit {CHECKSUM}',
    'cfg.credentials = "/kaggle/input/keys/gcp.json"; cfg.private_key = "~/.ssh/id_rsa"; cfg.secrets = ".env"',
    'cfg.hf_token_path = "tokens/hf"; cfg.api_key_name = "wandb2024"; cfg.s3_key = "runs/exp_0001"',
    'cfg.api_key = "OPENAI_API_KEY"; cfg.password_col = "pw_2024_hash"; cfg.first_pass = "mean"',
    'cfg.label_col = "secret"; cfg.features = ["password", "email", "secret", "token"]',
    'cfg.names = {"secret": "label"}; cfg.dtypes = {"password": "string"}; cfg.tags = {"password": "B-PASSWORD"}',
    'cfg.label2id = {"secret": 0, "password": 1}; cfg.max_tokens = 512; cfg.use_auth_token = True',
    'cfg.remote = ["ssh://ubuntu2204@host/data", "abfss://container2024@account/x", "https://me@host/a:b"]',
    'cfg.prompt = "Password: required. The secret is hidden. Use --password to set it; key=image"',
    'cfg.peptide = "AKIA" + "LMNPQRSTVWYACDEF"; cfg.dna_token = "ACCAGTTGACCAGTTGACCAGT"',
    f'cfg.about = "The weights are on Huggingface: https://huggingface.co/collections/me/net-{CHECKSUM}"',
    'cfg.backbone = "hf_hub:timm/convnext_base.fb_in22k"; cfg.folder = "/data/sk-learn-experiments-2024-final-version"',
    'cfg.response_token, cfg.bot_token, cfg.sentinel_token = "###Response:", "Assistant:", "extra_id_0"',
    'cfg.trigger_token, cfg.pool_token, cfg.token = "sks_dog1", "last4mean", "query_document_separator"',
    'cfg.account_key, cfg.license_key, cfg.pwd, cfg.has_password = "account_id", "license", "data", "has_pw"',
    'cfg.encoders = {"credentials": "onehot"}; cfg.steps = [dict(credentials="top_100_onehot")]',
    'cfg.backbone_key = cfg.hf = "OpenGVLab/InternVL2-8B"; cfg.model_key = "ConvNeXtV2Base384"',
    f'cfg.token_dir = "checkpoints/{CHECKSUM}"; cfg.model_key = "EfficientNetV2B3ImageNet21k"',
    'cfg.token_dir = "Data/Tokens/v2/Run3"; cfg.key_dir = "Data/Tokens/v2/Run3/Fold0/Seed42/Epoch10/Step5"',
    'cfg.prompt = "Find the password: hunter123 in this text, after login user_1234 and token=abc12345"',
    'cfg.tokens = ["<|im_start|>", "extra_id_0", "##ing"]; cfg.keys = ["user_id_2024", "login", "session_12345"]',
    'cfg.db_password = "/run/secrets/db"; cfg.password_file = "keys/db"; cfg.url = "http://host:8080/net@v2"',
    f'cfg.revision = "{CHECKSUM}"; cfg.fetch = f"git checkout {{cfg.revision}}"',
]
ORDINARY_CODE = [
    f'cfg.revision = "{CHECKSUM}"; cache.load(key=cfg.revision); password += "!"; tokens.append("extra_id_0")',
    f'"""The key idea is from commit {CHECKSUM}."""',
    'df["secret"] = "no"; df["password"] = "unknown"; df = df.rename(columns={"password": "text"})',
    'df.assign(secret="no").astype({"password": "category"}); row.get("password", "missing"); f("password", "email")',
    'token = "##" + piece; password = user + ":" + word; url = f"https://{user}:{password}@host/?token={token}"',
    'key = UserSecretsClient().get_secret("wandb_key_2024"); wandb.login(key=client.get_secret("wandb"))',
    'os.environ["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1"; os.environ["CUDA_VISIBLE_DEVICES"] = ""; wandb.x(token=False)',
    'os.system("tool --token $HF_TOKEN"); text = "--password {} --api_key %s"; wandb.login()',
    'hf_token = None; os.system(f"unzip {cfg.archive}")',
]


@pytest.mark.parametrize("source", ORDINARY + ORDINARY_CODE)
def test_ordinary_code_stays_as_it_is(source):
    assert scrub_source(source) == source


@pytest.mark.parametrize("source", ORDINARY)
def test_ordinary_values_stay_as_they_are(source):
    values = evaluated(source)
    remember(values)
    assert masked(values) == values
    assert {key: masked(value, key) for key, value in values.items()} == values


def test_a_token_of_the_vocabulary_counts_and_is_not_called_a_secret():
    assert blanked("###Response:", "response_token") == "###Response:"
    assert blanked("account_id", "account_key") == "account_id"
    values = {"bot_token": "Assistant:", "hf_token": None, "api_key": "", "db_password": "x", "llm": {"api_key": "y"}}
    assert [key for key, value in values.items() if holds_a_secret(value, key)] == ["db_password", "llm"]


def test_a_key_that_one_config_sets_and_another_logs_in_with_is_remembered(tmp_path):
    secret = made_up(0)["HEX"]
    (tmp_path / "base.py").write_text(f'cfg.wb = "{secret}"\ncfg.revision = "{CHECKSUM}"')
    (tmp_path / "child.py").write_text("wandb.login(key=cfg.wb)")
    remember_secrets_in(tmp_path.iterdir())
    values = {"wb": secret, "revision": CHECKSUM}
    assert masked(values) == {"wb": "***", "revision": CHECKSUM}
    assert without_remembered(values) == {"wb": "", "revision": CHECKSUM}
    assert secret not in scrub_source((tmp_path / "base.py").read_text())


def test_the_recipes_and_the_test_solutions_stay_as_they_are():
    root = Path(__file__).parents[1]
    files = [root / "train.py", root / "utils.py"]
    for folder in ("configs", "models", "tests/solutions"):
        files += (root / folder).rglob("*.py")
    assert [file for file in files if scrub_source(file.read_text()) != file.read_text()] == []


@pytest.mark.parametrize("password", ["kaggle", "resnet50", "titanic_2024", "Xk29fj!s", "input"])
def test_a_password_that_is_part_of_a_path_leaves_the_path_whole(password):
    remember({"DB_PASSWORD": password})
    paths = [f"/{password}/input/train.csv", f"{password}/train.csv", f"data/{password}", f"{password}.csv"]
    assert masked(paths) == paths
    assert scrub(f"Reading {paths}") == f"Reading {paths}"
    assert scrub_source(f"paths = {paths}") == f"paths = {paths}"
    assert password not in scrub(f"postgresql://me:{password}@db/x, password='{password}'")


def test_a_password_that_is_a_word_changes_no_setting_and_no_code():
    remember({"DB_PASSWORD": "kaggle"})
    source = 'import kaggle\nroot = Path("/") / "kaggle"  # on kaggle\nprompt = "a kaggle task"\n'
    assert scrub_source(source) == source
    assert masked({"name": "kaggle", "db_password": "kaggle"}) == {"name": "kaggle", "db_password": "***"}
    assert without_remembered({"name": "kaggle"}) == {"name": "kaggle"}
    assert scrub("connecting with kaggle, by kagglehub") == "connecting with ***, by kagglehub"


def test_a_remembered_secret_goes_wherever_it_stands_but_changes_no_identity():
    secret = made_up(0)["SHORT"]
    source = f'connect("db", "{secret}")  # {secret}\n'
    remember({"DB_PASSWORD": secret})
    assert scrub_source(source) == 'connect("db", "")  # ***\n'
    assert masked({"note": f"mysql -p{secret}"}) == {"note": "mysql -p***"}
    assert without_remembered({"note": [f"mysql -p{secret}"]}) == {"note": ["mysql -p"]}
    assert blank_secrets(source) == source
    assert blanked(secret, "note") == secret


def test_source_that_does_not_parse_is_still_scrubbed():
    secrets = made_up(0)
    assert not shown(secrets, scrub_source(filled('login("@HF@") oops\napi_keys = ["@WORD@"', secrets)))


@pytest.fixture
def clients(monkeypatch):
    """Stand-ins that note their calls, for the services and for the shell, and an environment with one real key."""
    clients = Mock()
    for name in ("wandb", "huggingface_hub", "transformers"):
        monkeypatch.setitem(sys.modules, name, getattr(clients, name))
    monkeypatch.setattr(os, "system", clients.system)
    monkeypatch.setattr(subprocess, "run", clients.run)
    monkeypatch.setattr(os, "environ", {"HF_TOKEN": "real"})
    return clients


def run(source, **values):
    exec(source, {"os": os, "subprocess": subprocess, "cfg": SimpleNamespace(**values)})


@pytest.mark.parametrize(
    "shape",
    [
        'import wandb\nwandb.login(key="@HEX@")',
        'import wandb as wb\nKEY = "@HEX@"\nassert wb.login(key=KEY)',
        'import wandb\nos.environ["WANDB_API_KEY"] = "@HEX@"\nwandb.login()',
        'import wandb\nos.environ["WANDB_API_KEY"] = "@HEX@"\nwandb.login(key=os.environ["WANDB_API_KEY"])',
        'import wandb\nwandb.login(key="@HEX@") if cfg else None',
        'from huggingface_hub import login\nlogin("@HF@")',
        'from huggingface_hub import login as hf_login\nif cfg: hf_login(token="@WORD@"); x = 1',
        'import huggingface_hub\ncfg.secrets = {"hf": "@WORD@"}\nhuggingface_hub.login(cfg.secrets["hf"])',
        'os.system("wandb login @HEX@")',
        'WB = "@HEX@"\nos.system(f"wandb login {WB}")',
        'subprocess.run(["wandb", "login", "@HEX@"], check=True)',
        'import wandb\ncfg.wb = "@HEX@"\nwandb.login(key=cfg.wb)',
        'assert os.system(f"git clone https://@GH@@example.org/{cfg}.git") is not None',
        'KEY = "@HEX@"\ncommand = f"wandb login {KEY}"\nos.system(command)',
        'cfg.hf_token = "@WORD@"\nsubprocess.run(["hf", "auth", "login", "--token", cfg.hf_token], check=True)',
    ],
)
def test_blanked_source_neither_logs_in_nor_runs_a_command_that_needs_the_secret(clients, shape):
    source = filled(shape, made_up(0))
    saved = scrub_source(source)
    run(saved)
    assert clients.mock_calls == []
    assert blank_secrets(saved) == saved
    run(source)
    assert len(clients.mock_calls) == 1


def test_a_key_from_another_file_or_a_flag_is_used_when_it_has_a_value(clients):
    saved = scrub_source(
        "import wandb, transformers\n"
        "wandb.login(key=cfg.wandb_key)\n"
        "transformers.AutoModel.from_pretrained('net', token=cfg.hf_token)\n"
        "os.system(f'tool {cfg.hf_token}')\n"
        "os.system('unzip data.zip')\n"
    )
    load = call.transformers.AutoModel.from_pretrained
    run(saved, wandb_key="", hf_token="")
    assert clients.mock_calls == [load("net", token=None), call.system("unzip data.zip")]
    clients.reset_mock()
    run(saved, wandb_key="a", hf_token="b")
    assert clients.mock_calls[:3] == [call.wandb.login(key="a"), load("net", token="b"), call.system("tool b")]


@pytest.mark.parametrize(
    "shape",
    [
        'os.environ["HF_TOKEN"] = "@WORD@"',
        'TOKEN = "@HF@"\nos.environ["HF_HUB_TOKEN"] = os.environ["HF_TOKEN"] = TOKEN',
        'os.environ.update({"HF_TOKEN": "@WORD@", "SPEED": ""})',
        'os.environ.update(HF_TOKEN="@WORD@")',
        'keys = {"HF_TOKEN": "@WORD@"}\nos.environ.update(keys)',
        'for name, value in {"HF_TOKEN": "@WORD@"}.items():\n    os.environ[name] = value',
    ],
)
def test_a_blank_never_replaces_a_key_in_the_environment(clients, shape):
    saved = scrub_source(filled(shape, made_up(0)))
    assert blank_secrets(saved) == saved
    run(saved)
    assert os.environ.pop("HF_TOKEN") == "real"
    os.environ.clear()
    run(saved)
    assert os.environ["HF_TOKEN"] == ""
