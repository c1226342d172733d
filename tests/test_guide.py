import os
import re
import subprocess

import pandas as pd
import pytest
from sklearn.datasets import load_digits

from harness import ROOT


def test_the_guides_commands_lead_to_a_good_submission(tmp_path, warm_python):
    pytest.importorskip("optuna")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/guide.md").read_text(), re.DOTALL)
    start_warm = ['python() { "$WARM_PYTHON" "$@"; }', 'foldwise() { python -m foldwise "$@"; }']
    script = "\n".join([*start_warm, *blocks])
    subprocess.run(["bash", "-exc", script], cwd=tmp_path, env=os.environ | {"WARM_PYTHON": warm_python}, check=True)

    submission = pd.read_csv(tmp_path / "digits/submission.csv")
    assert submission["id"].tolist() == list(range(900, 1797))
    assert (submission["label"] == load_digits().target[900:]).mean() > 0.85
