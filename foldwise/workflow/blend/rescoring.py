"""Whether a blend's scores still hold on the table as it is now."""

import math

from foldwise.config.options import Config, as_list
from foldwise.config.plugins import imports_restored
from foldwise.predictions.judge import Judge
from foldwise.predictions.table import Predictions
from foldwise.predictions.truth import Truth
from foldwise.workflow.blend.record import Blend
from foldwise.workflow.blend.thresholds import apply_thresholds, rule_from_json
from foldwise.workflow.experiments import OOF
from foldwise.workflow.table_versions import current_version, labels_key, table_name


def scored_tables(cfg: Config) -> list[list[str]]:
    """For `Blend.tables`."""
    key = labels_key(cfg)
    paths = as_list(getattr(cfg, key))
    return [[str(path), checksum] for path, checksum in zip(paths, current_version(cfg, key) or [], strict=False)]


def table_that_outdates(blend: Blend) -> str | None:
    """The table with the true targets, if it has changed so that the blend's scores are no longer its scores."""
    with imports_restored():
        tables = _tables_then(blend)
        if tables is None:
            return None
        key = labels_key(tables)
        now = current_version(tables, key)
        if now is None or now == [checksum for _, checksum in blend.tables or []]:
            return None
        try:
            if _scores_as_before(blend):
                return None
        except Exception:  # rows were dropped, say, and the metric is the user's code
            pass
        return table_name(tables, key)


def _tables_then(blend: Blend) -> Config | None:
    """A config that names them. Format 1 has them only in its saved source, which may no longer load."""
    if blend.tables is not None:
        return Config(train_df=[path for path, _ in blend.tables])
    try:
        return blend.config()
    except Exception:
        return None


def _scores_as_before(blend: Blend) -> bool:
    cfg = blend.config()
    truth = Truth(cfg)
    oof, rows = truth.pair(Predictions.load(blend.path / OOF, cfg))
    if not blend.partial and len(rows) < len(truth.validated):
        return False
    rules = {target: rule_from_json(rule) for target, rule in blend.thresholds.items()}
    judge = Judge.of(cfg, oof, rows)
    score = judge.score(apply_thresholds(rules, oof.array(judge.columns), judge.columns))
    return blend.score is not None and math.isclose(score, blend.score, rel_tol=1e-9)
