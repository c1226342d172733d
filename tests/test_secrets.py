"""Keys and tokens reach no file and no console."""

import zipfile

import pytest

CONFIG = """
import os
cfg.s3_access_key = "AKIA" "HUSHONE"
cfg.hf_token: str = os.environ.get("NO_SUCH_TOKEN", "hf_HUSHTWO")
cfg.db_password = "HUSH"
cfg.services = {"mail": {"api_key": "HUSHFOUR"}, "db": "postgresql://me:HUSHFIVE@db/x"}
# cfg.hf_token = "hf_HUSHOLD"
cfg.pad_token, cfg.sort_key = "padding", "length"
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
