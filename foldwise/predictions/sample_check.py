"""What can be known before training of why a sample submission could not be filled."""

from collections.abc import Callable, Collection

import pandas as pd

from foldwise.config.options import Config, as_list
from foldwise.config.plugins import import_plugin
from foldwise.core.errors import UsageError, first_few
from foldwise.core.tables import INDEX
from foldwise.predictions.classes import class_column, listed_classes
from foldwise.predictions.keys import has_key, ids_of, key_name
from foldwise.predictions.sample import Sample

_NAMES_IN_PP_STOCK = {"fw", "to_predictions", "getattr"}
_WAY_OUT = "or define to_submission in the postprocess module."


def check_sample(
    cfg: Config, sample: Sample, test: pd.DataFrame | None, true_labels: Callable[[str], Collection[str]]
) -> None:
    sample.require_header(cfg, test)
    if cfg.submission_rows == "free":
        return
    sample.require_distinct_rows(cfg)
    if test is None or not has_key(test, cfg.id_col) or not _only_names_the_outputs(cfg):
        return

    key = as_list(cfg.id_col)
    if has_key(sample.table, key):
        sample.require_unique(key)
        _require_test_ids(cfg, sample, test)
    elif len(key) == 1 and INDEX in sample.table:
        key = [INDEX]
    else:
        raise UsageError(
            f"{sample.path} has the columns {first_few(sample.table)}, and no {key_name(key)}. Set id_col, {_WAY_OUT}"
        )
    _require_targets(cfg, sample.path, sample.value_columns(key), true_labels)


def _only_names_the_outputs(cfg: Config) -> bool:
    """As pp_stock does. Any other postprocess may make ids and columns of its own."""
    module = import_plugin(cfg, "post_process_pipeline")
    code = getattr(getattr(module, "post_process_pipeline", None), "__code__", None)
    if code is None or hasattr(module, "to_submission"):
        return False
    texts = {constant for constant in code.co_consts if isinstance(constant, str)}
    return set(code.co_names) == _NAMES_IN_PP_STOCK and texts == {"preds", "classes"}


def _require_test_ids(cfg: Config, sample: Sample, test: pd.DataFrame) -> None:
    """A dataset may cut its items into pieces with new ids, but then keeps none of the table's."""
    if cfg.row_limit:
        return
    ids = ids_of(sample.table, cfg.id_col)
    test_ids = ids_of(test, cfg.id_col).astype(str)
    lacking = ids[~ids.isin(test_ids)]
    differ_in_zeros = lacking.str.lstrip("0").isin(test_ids.str.lstrip("0")).any()
    if len(lacking) and (len(lacking) < len(ids) or differ_in_zeros):
        raise UsageError(f"{sample.path} has ids that test_df lacks: {first_few(lacking)}. Correct one, {_WAY_OUT}")


def _require_targets(cfg: Config, path: str, columns: list[str], true_labels: Callable[[str], Collection[str]]) -> None:
    targets = as_list(cfg.target_cols)
    if not targets or not columns:
        return
    prefixes = tuple(class_column(target, "") for target in targets)
    names = set(targets)
    if len(targets) == 1:
        if len(columns) > 1:  # the classes' bare names, of which a dataset may make its own
            return
        names.update(listed_classes(cfg, targets[0]), true_labels(targets[0]))
    unknown = [name for name in columns if name not in names and not name.startswith(prefixes) and not name.isdigit()]
    if unknown:
        raise UsageError(
            f"{path} has the columns {first_few(unknown)}, which are no targets. Check target_cols, {_WAY_OUT}"
        )
