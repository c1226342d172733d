import os
import shlex

import cv2
import nbformat
import numpy as np
import pandas as pd
import pytest
from nbclient import NotebookClient
from sklearn.datasets import load_digits

from harness import ROOT

pytestmark = pytest.mark.slow


def write_competition(folder):
    """scikit-learn's digits, in the files and the size of Kaggle's. Returns the test rows' labels."""
    digits = load_digits()
    pixels = np.stack([cv2.resize(image * 255 / 16, (28, 28)).ravel() for image in digits.images[:700]])
    table = pd.DataFrame(pixels.astype(int)).add_prefix("pixel")
    table[:500].assign(label=digits.target[:500]).to_csv(folder / "train.csv", index=False)
    table[500:].to_csv(folder / "test.csv", index=False)
    pd.DataFrame({"ImageId": range(1, 201), "Label": 0}).to_csv(folder / "sample_submission.csv", index=False)
    return digits.target[500:700]


def test_the_example_notebook_trains_and_submits(tmp_path, warm_python):
    data, working, commands = (tmp_path / name for name in ("données brutes", "mon répertoire", "bin"))
    for folder in (data, working, commands):
        folder.mkdir()
    labels = write_competition(data)
    for name, words in (("python", ""), ("foldwise", "-m foldwise")):  # they start warm
        (commands / name).write_text(f'#!/bin/sh\nexec {shlex.quote(warm_python)} {words} "$@"\n')
        (commands / name).chmod(0o755)

    notebook = nbformat.read(ROOT / "examples/kaggle.ipynb", as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    path = f"{commands}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"DATA": str(data), "PATH": path, "IPYTHONDIR": str(tmp_path / "ipython")}
    NotebookClient(notebook, timeout=300).execute(cwd=working, env=environment)

    # A shell command that fails does not fail its cell.
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))
    assert not any(word in printed for word in ("error:", "warning:", "Traceback")), printed
    submission = pd.read_csv(working / "submission.csv")
    assert submission.ImageId.tolist() == list(range(1, 201))
    assert (submission.Label == labels).mean() > 0.8
