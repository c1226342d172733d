"""Subfolders of the plug-in folders: packages of shared code, and data/ds_samples/."""

import sys
from importlib import import_module

import pandas as pd
import pytest

import foldwise as fw
from foldwise.workflow.jobs.project import frozen
from harness import Project, largest_difference

TOY = ["-C", "cfg_toy"]
SHIFTED_MODEL = """
from toy_parts.shift import shift

class Net(Net):
    def __init__(self, cfg):
        super().__init__(cfg)
        for weight in self.parameters():
            weight.data += shift()
"""


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def write_shift(project, value):
    project.write("models/toy_parts/shift.py", f"def shift():\n    return {value}\n")


@pytest.fixture
def shifted(project):
    project.write("models/toy_parts/__init__.py", "")
    write_shift(project, 0.25)
    project.append("models/mdl_toy.py", SHIFTED_MODEL)
    return project


@pytest.mark.parametrize("package", ["toy_parts", "models.toy_parts"])
@pytest.mark.parametrize("has_init", [True, False])
def test_each_load_imports_a_subfolder_as_it_is_now_in_that_project(tmp_path, monkeypatch, package, has_init):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    one, other = Project(tmp_path / "one", None), Project(tmp_path / "other", None)
    for project in (one, other):
        project.append("configs/cfg_toy.py", f"from {package} import shift\ncfg.shift = shift.shift()")
        if has_init:
            project.write("models/toy_parts/__init__.py", "")
    for project, value in [(one, 1), (other, 2), (other, 3), (one, 4)]:
        write_shift(project, value)
        assert fw.load_config(TOY, project.root).shift == value


def test_a_package_in_the_root_stays_imported(tmp_path):
    one, other = Project(tmp_path / "one", None), Project(tmp_path / "other", None)
    one.write("carried_library/__init__.py", "")
    fw.load_config(TOY, one.root)
    library = import_module("carried_library")
    fw.load_config(TOY, other.root)
    assert sys.modules.pop("carried_library") is library


def test_a_subfolder_is_saved_with_the_run_bundled_and_counts_for_its_identity(shifted):
    shifted.train(*TOY)
    first = shifted.run().weights()
    expected = shifted.run().table("predictions_test")
    shifted.foldwise("bundle", "output/cfg_toy", "-o", "bundle")

    write_shift(shifted, 0.75)
    shifted.train(*TOY)
    assert largest_difference(first, shifted.run().weights()) > 0

    (shifted / "models/toy_parts/shift.py").unlink()
    shifted.spawn("bundle/predict.py", "--test_df", "input/sample_toy/test_df.csv", "-o", "out.csv").wait()
    pd.testing.assert_frame_equal(pd.read_csv(shifted / "out.csv"), expected, atol=1e-6)


def test_a_frozen_copy_has_the_subfolders_of_plug_ins_that_a_sweep_may_switch_to(project):
    write_shift(project, 1)
    project.write("models/mdl_other.py", "from toy_parts.shift import shift")
    with frozen(fw.load_config(TOY, project.root)) as source:
        write_shift(project, 2)
        source.load()
        assert import_module("mdl_other").shift() == 1


def test_a_sample_in_ds_samples_keeps_its_name_and_reaches_spawned_workers(project):
    (project / "data/ds_samples").mkdir(exist_ok=True)
    (project / "data/sample_toy.py").rename(project / "data/ds_samples/sample_toy.py")
    project.write("data/toy_data_parts/__init__.py", "from sample_toy import DATA_KEYS")
    project.append("data/ds_toy.py", "import toy_data_parts")
    project.append("utils.py", "import multiprocessing\nmultiprocessing.set_start_method('spawn', force=True)")
    project.train(*TOY, "--num_workers", 1, "--epochs", 1, "--val", False, "--test", False, cold=True)
    assert (project / "input/sample_toy/train_df.csv").is_file()
    assert (project.run().file("source") / "data/ds_samples/sample_toy.py").is_file()
