import json
from collections import Counter

import pandas as pd
import pytest

from harness import ROOT
from windows_tables import write_windows_tables

RECIPES = sorted(file.stem for file in (ROOT / "configs").glob("cfg_*.py") if "sample_data" in file.read_text())


def check(project, *flags, status=0, env=None):
    (temporary := project / "tmp").mkdir(exist_ok=True)
    outcome = project.foldwise("check", "-C", *flags, status=status, env={"TMPDIR": temporary} | (env or {}))
    assert not (project / "output").exists()
    assert not list(temporary.glob("foldwise-*"))
    return outcome


def test_a_long_run_is_tried_on_a_few_batches_with_every_stage(project):
    project.append("data/sample_toy.py", "_table = table\ntable = lambda rows, **how: _table(rows * 100, **how)")
    project.append("configs/cfg_toy.py", "cfg.fold = None")
    flags = ["--epochs", 1000, "--grad_accumulation", 64, "--awp", "--adv_start_epoch", 900, "--train_val"]
    bucket = ["--s3_bucket_name", "b", "--s3_endpoint_url", "no address at all"]
    outcome = check(project, "cfg_toy", *flags, *bucket, env={"TOY_TRACE": project / "trace"})

    calls = [json.loads(line) for line in (project / "trace").read_text().splitlines()]
    counts = Counter(call["where"] for call in calls)
    assert counts["load_train"] == 48  # five steps of two micro-batches, and one for the second seed
    assert counts["forward"] == 24  # each twice, for AWP
    assert counts["load_test"] == 2 * 32
    passes = [call["where"] for call in calls if call["where"] in ("forward", "val")]
    assert "forward" in passes[passes.index("val") :]
    for words in ("5 steps for fold 0, with AWP", "train_val   gave", "wrote 32 rows of id, y", "passed"):
        assert words in outcome.stdout


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.slow
def test_every_recipe_passes(project, recipe):
    outcome = check(project, recipe, "--rows", 8)
    assert "validation  gave" in outcome.stdout and "error" not in outcome.stderr


def test_a_fault_in_the_submission_shows_with_the_users_own_line(project):
    project.append("postprocess/pp_stock.py", "def to_submission(cfg, predictions):\n    return predictions['nope']")
    outcome = check(project, "cfg_toy", status=1)
    assert str(project / "postprocess/pp_stock.py") in outcome.stderr and "KeyError: 'nope'" in outcome.stderr
    assert "failed" in outcome.stdout


def test_a_mistake_is_told_once(project):
    outcome = check(project, "cfg_toy", "--monitor", "val_rmes", status=2)
    assert outcome.text.count("monitor is val_rmes") == 1 and "Traceback" not in outcome.text


def test_a_leak_in_a_fold_that_the_dry_run_does_not_touch_fails_the_check(project):
    check(project, "cfg_toy")
    train = pd.read_csv(file := project / "input/sample_toy/train_df.csv")
    train.assign(patient=[*range(41), 1]).to_csv(file, index=False)
    outcome = check(project, "cfg_toy", "--group_col", "patient", status=2)
    assert "error: Fold 2 shares groups (patient)" in outcome.stdout and "submission  wrote" in outcome.stdout


def test_a_nan_loss_fails_the_check(project):
    assert "The loss is NaN" in check(project, "cfg_toy", "--nan_ids", "r1", status=2).stdout


def test_an_older_create_submission_gets_a_sample_of_the_rows_that_were_predicted(project):
    project.write(
        "submission.py",
        """
        import pandas as pd

        def create_submission(cfg, results, dataset, pre):
            sample = pd.read_csv(cfg.sample_submission)
            sample["y"] = results["preds"].numpy()
            sample.to_csv(f"{cfg.output_dir}/fold{cfg.fold}/submission_seed{cfg.seed}.csv", index=False)
        """,
    )
    assert "wrote 4 rows" in check(project, "cfg_toy", "--rows", 4).stdout


def test_create_submission_is_found_by_import_and_not_by_its_spelling(project):
    project.write(
        "postprocess/writers.py",
        """
        import pandas as pd

        def write(cfg, results, dataset, pre):
            sample = pd.read_csv(cfg.sample_submission).assign(y=results["preds"].numpy())
            sample.to_csv(f"{cfg.output_dir}/fold{cfg.fold}/submission_seed{cfg.seed}.csv", index=False)
        """,
    )
    project.append("postprocess/pp_stock.py", "from writers import write as create_submission")
    assert "wrote 4 rows" in check(project, "cfg_toy", "--rows", 4).stdout


def test_a_postprocess_that_cannot_be_imported_fails_the_dry_run_and_the_audit_is_still_told(project):
    project.append("postprocess/pp_stock.py", "import no_such_library")
    outcome = check(project, "cfg_toy", "--group_col", "patient", status=1)
    assert outcome.stderr.count("No module named 'no_such_library'") == 1
    assert "has no column patient" in outcome.stdout and "failed the check" in outcome.stdout


def test_tables_in_another_encoding_pass_once_it_is_named(project):
    flags = write_windows_tables(project)
    assert "table_encoding" in check(project, "cfg_toy", *flags, status=2).stdout
    assert "wrote 2 rows" in check(project, "cfg_toy", *flags, "--table_encoding", "cp1252").stdout


def test_two_ranks_find_a_parameter_without_a_gradient(project):
    model = (project / "models/mdl_toy.py").read_text()
    project.write("models/mdl_toy.py", model.replace("self.cfg = cfg", "self.cfg, self.idle = cfg, nn.Linear(1, 1)"))
    assert "idle.weight" in check(project, "cfg_toy", "--ranks", 2, status="failure").stderr


OWN_POSTPROCESS = """
import numpy as np
import foldwise as fw

def post_process_pipeline(cfg, val_data, val_df):
    preds = val_data["preds"].numpy().ravel()
    return val_df[fw.as_list(cfg.id_col)].assign(y=preds, {more})

def to_submission(cfg, predictions):
    return predictions[fw.as_list(cfg.id_col)].assign(y={submitted})
"""


def check_postprocess(project, more, submitted="predictions.y", *flags, status=0):
    project.write("postprocess/pp_own.py", OWN_POSTPROCESS.format(more=more, submitted=submitted))
    return check(project, "cfg_toy", "--post_process_pipeline", "pp_own", *flags, status=status).stdout


def test_text_that_the_submission_needs_is_warned_of_although_untrained_runs_agree_in_it(project):
    told = check_postprocess(project, "rle='', note='x'", "predictions.rle")
    assert told.count("warning: One run works") == 1 and "make the text in to_submission" in told
    assert "two runs    scored their average" in told


def test_text_that_nothing_needs_passes_and_quantised_probabilities_do_not(project):
    levels = "fw.array_column(cfg, [np.arange(120, 130, dtype='uint8')] * len(preds))"
    mask = "fw.array_column(cfg, [np.array([0, 255], 'uint8')] * len(preds))"
    told = check_postprocess(project, f"note=preds.astype(str), levels={levels}, mask={mask}")
    assert "scored and submitted their average" in told and "predicted 9 rows of id, y, note, levels and 1" in told
    assert "The arrays in levels hold whole numbers" in told and "with 1 warning" in told


def test_the_second_runs_one_step_is_enough_for_any_weights_and_schedule(project):
    flags = ["--final_weights", "best", "--ema_decay", 0.9, "--warmup", 1, "--schedule", "cosine"]
    assert "scored and submitted their average" in check(project, "cfg_toy", *flags).stdout


def test_what_only_a_second_seed_shows_fails_the_check(project):
    told = check_postprocess(project, "top=fw.array_column(cfg, [np.ones(1 + cfg.seed)] * len(preds))", status=2)
    assert "error: cv would make no submission. The arrays in top cannot be combined" in told


def test_a_metric_that_needs_the_datasets_own_columns_is_warned_of(project):
    project.edit("data/ds_toy.py", "= df, cfg, mode", "= df.assign(extra=1), cfg, mode")
    project.write("metrics/own_error.py", "def calc_metric(cfg, predictions, df, pre):\n    return df.extra.sum()")
    outcome = check(project, "cfg_toy", "--metric", "own_error", "--metric_mode", "min")
    assert "cv would not score the out-of-fold predictions" in outcome.stdout and "'extra'" in outcome.stderr
