"""`foldwise new`, from the checkout and from the wheel."""

import ast
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

import foldwise
from foldwise.config.loading import load_config
from foldwise.core.errors import UsageError
from foldwise.store.sources import all_sources
from foldwise.workflow.new import new_project, template
from harness import ROOT

RECIPES = template()["recipes"]
LISTED = {*template()["common"], *(name for recipe in RECIPES.values() for name in recipe["files"])}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_new_folder_has_all_that_its_recipe_imports(tmp_path, monkeypatch, recipe):
    monkeypatch.setattr(sys, "path", list(sys.path))
    written = {file.relative_to(tmp_path) for file in new_project(tmp_path, recipe)}
    load_config(["-C", f"cfg_{recipe}"], root=tmp_path)
    needed = {file.relative_to(ROOT) for file in all_sources(load_config(["-C", f"cfg_{recipe}"], root=ROOT))}
    assert needed <= written


def test_every_plug_in_belongs_to_a_recipe():
    folders = ("configs", "data", "models", "postprocess", "metrics")
    tracked = subprocess.run(["git", "ls-files", *folders], cwd=ROOT, capture_output=True, text=True).stdout.split()
    if not tracked:
        pytest.skip("not a git checkout")
    assert set(tracked) <= LISTED


def test_nothing_is_overwritten_and_a_recipe_can_be_added(tmp_path):
    (tmp_path / "utils.py").write_text("mine")
    with pytest.raises(UsageError, match=r"exist already.*utils\.py"):
        new_project(tmp_path)
    assert os.listdir(tmp_path) == ["utils.py"]

    (tmp_path / "utils.py").unlink()
    new_project(tmp_path)
    (tmp_path / "utils.py").write_text("mine")
    new_project(tmp_path, "text")
    assert (tmp_path / "utils.py").read_text() == "mine"
    assert (tmp_path / "configs/cfg_text.py").exists()
    assert "transformers" in (tmp_path / "requirements.txt").read_text()
    with pytest.raises(UsageError, match="Did you mean image"):
        new_project(tmp_path, "images")


def test_the_wheel_carries_the_template_alone_and_makes_a_standalone_folder(project, tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*", "input", "output", "__pycache__"))
    (checkout / "configs/cfg_private.py").write_text("")
    (checkout / "data/train.csv").write_text("")
    (wheel,) = WheelBuilder(str(checkout)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        archive.extractall(tmp_path / "site")
    assert {name.split("/")[0] for name in names} == {"foldwise", f"foldwise-{foldwise.__version__}.dist-info"}
    assert {name.removeprefix("foldwise/template/") for name in names if "/template/" in name} == LISTED

    project.root = tmp_path
    project.foldwise("new", "my comp", "--standalone", env={"PYTHONPATH": tmp_path / "site"})
    shutil.rmtree(tmp_path / "site")
    project.root = tmp_path / "my comp"
    project.append("metrics.py", "print(fw.__file__)")
    assert str(project / "foldwise") in project.train("-C", "cfg_digits", "--fold", 0, "--epochs", 2).stdout
    assert project.run("cfg_digits").result["score"] > 0.9
    project.foldwise("new", "second", "--recipe", "image")
    assert (project / "second/metrics.py").read_text() == (ROOT / "metrics.py").read_text()


def test_the_command_line_starts_without_torch_or_pandas():
    code = "import sys, foldwise.cli\ntry: foldwise.cli.main(['--help'])\n"
    code += "finally: print({'torch', 'pandas'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.endswith("set()\n")


def test_editors_see_the_same_public_names_as_programs():
    tree = ast.parse((ROOT / "foldwise/__init__.py").read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and "foldwise" in node.module]
    for_editors = {alias.name: node.module for node in imports for alias in node.names}
    assert sorted(for_editors) == foldwise.__all__
    assert all(getattr(foldwise, name).__module__.startswith(module) for name, module in for_editors.items())


def test_a_closed_pipe_gives_no_traceback(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-u", "-m", "foldwise", "new", tmp_path]
    ended = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (141, b"")
