"""Keys and tokens reach no file and no console."""

import json
import zipfile

import pytest

from harness import TOY
from test_secrets_shapes import filled, made_up, shown

CONFIG = """
import os
cfg.s3_access_key = "AKIA" "HUSHONE"
cfg.hf_token: str = os.environ.get("NO_SUCH_TOKEN", "hf_HUSHTWO")
cfg.db_password = "HUSH"
cfg.services = {"mail": {"api_key": "HUSHFOUR"}, "db": "postgresql://me:HUSHFIVE@db/x"}
# cfg.hf_token = "hf_HUSHOLD"
cfg.pad_token, cfg.sort_key = "padding", "length"
cfg.response_token, cfg.wandb_key = "###Response:", None
"""


def everything_written(project):
    for file in (project / "output").rglob("*"):
        if file.suffix == ".pth":
            with zipfile.ZipFile(file) as archive:
                yield from (archive.read(name) for name in archive.namelist())
        elif file.is_file():
            yield file.read_bytes()


def test_secrets_in_the_config_and_in_flags_stay_secret(project):
    project.append("configs/cfg_toy.py", CONFIG)
    project.append(
        "models/mdl_toy.py",
        """
        class Net(Net):
            def __init__(self, cfg):
                super().__init__(cfg)
                print(cfg, vars(cfg))
                cfg.neptune_run["config"] = {key: value for key, value in vars(cfg).items() if key != "neptune_run"}
                cfg.neptune_run["note"].log(f"using {cfg.s3_secret_key}")
        """,
    )
    outcome = project.train("-C", "cfg_toy", "--s3_secret_key", "HUSHSIX", "--db_password=HUSH2")
    assert "HUSH" not in outcome.text
    assert not any(b"HUSH" in content for content in everything_written(project))

    saved = project.run().file("config", ".json").read_text() + outcome.stdout
    assert saved.count("padding") >= 2 and saved.count("'length'") >= 1
    assert "###Response:" in (project.run().file("source") / "configs/cfg_toy.py").read_text()
    told = outcome.stdout.split("are taken to hold one: ")[1].split(". Rename")[0]
    assert sorted(told.split(", ")) == ["db_password", "hf_token", "services"]
    assert "has finished already" in project.train("-C", "cfg_toy", "--hf_token", "another").stdout
    from_the_copy = project.spawn(project.run().file("source") / "train.py", "-C", "cfg_toy", "--name", "copy")
    from_the_copy.wait()
    assert project.run("copy").result["score"] == project.run().result["score"]


@pytest.mark.parametrize(
    ("file", "code"),
    [
        ("configs/cfg_toy.py", 'cfg.api_key = "HUSHSEVEN" + 1'),
        ("configs/cfg_toy.py", 'cfg.api_key = "HUSHSEVEN" oops'),
        ("configs/cfg_toy.py", 'raise OSError("no answer from " + cfg.hf_token)'),
        ("models/mdl_toy.py", "def Net(cfg):\n    raise ValueError(f'{cfg.hf_token} at {cfg.services}')"),
    ],
)
def test_tracebacks_hide_secrets(project, file, code):
    project.append("configs/cfg_toy.py", CONFIG)
    project.append(file, code)
    outcome = project.train("-C", "cfg_toy", status=1, env={"FOLDWISE_STATUS_FILE": "status.json"})
    assert "Traceback" in outcome.stderr
    assert "HUSH" not in outcome.text + (project / "status.json").read_text()


@pytest.mark.parametrize("flags", [["--s3_secret_kye", "HUSHEIGHT"], ["--s3_secret_key", "HUSH", "EIGHT"]])
def test_a_mistaken_flag_does_not_show_its_value(project, flags):
    assert "HUSH" not in project.train("-C", "cfg_toy", *flags, status=2).text


TYPED = """
import wandb
from huggingface_hub import login

cfg.wb = "@HEX@"
wandb.login(key=cfg.wb)
login("@HF@")  # the old one: @GH@
os.environ["KAGGLE_KEY"] = "@WORD@"
os.system(f"echo {cfg.model} --token @SHORT@ >> commands")
cfg.secrets = {"aws": "@B64@"}
cfg.api_keys = ["@OPENAI@"]
cfg.mirror = "https://@KGAT@@example.org/a.zip?token=@PEM@"
cfg.remark = f"signed with {cfg.secrets['aws']}"
cfg.neptune_key = None
cfg.search_space = {"lr": [0.01, 0.05]}
print(cfg)
"""
# In the config itself, and ahead of any import, so that no process can reach the real clients.
STAND_INS = """
import os, sys, types

def stand_in(key=None):
    if not key or os.environ.get("OFFLINE"):
        raise RuntimeError("this would prompt, or ask the service")

for name in ("wandb", "huggingface_hub"):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].login = stand_in
"""


def with_secrets(project, secrets):
    project.write("configs/cfg_toy.py", (TOY / "configs/cfg_toy.py").read_text() + STAND_INS + filled(TYPED, secrets))


def test_typed_secrets_reach_no_file_and_change_no_run_and_the_bundle_predicts_without_them(project):
    secrets = made_up(1)
    with_secrets(project, secrets)
    flag = ["--neptune_key", secrets["BOT"]]

    outcomes = [project.foldwise("cv", "-C", "cfg_toy", "--folds", 0, *flag)]
    outcomes.append(project.foldwise("sweep", "-C", "cfg_toy", "--trials", 1, *flag))
    assert "are taken to hold one: " in outcomes[0].text
    commands = (project / "commands").read_text()
    outcomes.append(project.foldwise("blend", "output/cfg_toy", "-o", "output/blend", env={"OFFLINE": 1}))
    outcomes.append(project.foldwise("bundle", "output/blend", "-o", "output/pack", "--no_trial", env={"OFFLINE": 1}))
    test_df = json.loads(project.run().file("config", ".json").read_text())["test_df"]
    predict = ["output/pack/predict.py", "--test_df", test_df, "-o", "out.csv"]
    outcomes.append(project.spawn(*predict, env={"OFFLINE": 1}).wait())
    assert (project / "out.csv").read_text().count("\n") == len(project.run().table("predictions_test")) + 1
    assert (project / "commands").read_text() == commands

    outcomes.append(project.foldwise("cv", "-C", "cfg_toy", env={"OFFLINE": 1}, status=1))
    assert "wandb.login" in outcomes[-1].stderr
    assert not shown(secrets, "".join(outcome.text for outcome in outcomes))
    assert not shown(secrets, b"".join(everything_written(project)).decode(errors="replace"))
    with_secrets(project, made_up(2))
    assert "has finished already" in project.train("-C", "cfg_toy").stdout


def test_a_password_that_is_the_name_of_a_folder_leaves_paths_and_code_whole(project):
    project.append("configs/cfg_toy.py", 'cfg.place = "sample_toy"\ncfg.notes = "input/sample_toy/notes.txt"')
    project.train("-C", "cfg_toy", env={"DB_PASSWORD": "sample_toy"})
    run = project.run()
    saved = json.loads(run.file("config", ".json").read_text())
    assert (project / saved["train_df"]).exists() and saved["place"] == saved["sample_data"] == "sample_toy"
    assert (run.file("source") / "configs/cfg_toy.py").read_text() == (project / "configs/cfg_toy.py").read_text()
    assert "has finished already" in project.train("-C", "cfg_toy").stdout
