"""Find blend weights by hill climbing."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from foldwise.predictions.judge import AnyJudge, StockJudge, as_loss
from foldwise.workflow.blend.thresholds import Rule, apply_thresholds

Loss = Callable[[np.ndarray], float]
_SMALLEST_STEP = 1 / 512
_LEAST_GAIN = 1e-7  # relative to the score
_ROWS_AT_A_TIME = 50_000


def mix(weights: Iterable[float], members: Iterable[np.ndarray]) -> np.ndarray:
    """The weighted sum. Fitting and predicting both use this, so they agree to the bit."""
    terms = (weight * values for weight, values in zip(weights, members, strict=True) if weight)
    total = next(terms)
    for term in terms:
        total += term
    return total


def climb(loss: Loss, members: int) -> np.ndarray:
    """From the mean or the best member, move one weight at a time while that helps, in ever smaller steps.

    The weights stay at 0 or above and sum to 1.
    """
    weights = min([np.full(members, 1 / members), *np.eye(members)], key=loss)
    lowest, step = loss(weights), 0.5
    while step >= _SMALLEST_STEP:
        before = lowest
        for member in range(members):
            for move in (step, -step):
                trial = weights.copy()
                trial[member] = max(0, trial[member] + move)
                if weights[member] == 1 or trial[member] == weights[member]:
                    continue
                trial /= trial.sum()
                if lowest - (found := loss(trial)) > _LEAST_GAIN * abs(found):
                    weights, lowest = trial, found
                    break
        if lowest == before:
            step /= 2
    return weights


def loss_of_weights(judge: AnyJudge, stack: np.ndarray, chosen: np.ndarray, rules: Mapping[str, Rule]) -> Loss:
    """On the rows of `stack` (members x rows x columns) that `chosen` marks."""
    if isinstance(judge, StockJudge) and judge.is_quadratic:
        return _quadratic_loss(judge, stack, chosen)
    judge, columns = judge.take(chosen), judge.columns
    stack = stack if chosen.all() else stack.compress(chosen, axis=1)
    return lambda weights: as_loss(judge.cfg, judge.score(apply_thresholds(rules, mix(weights, stack), columns)))


def _quadratic_loss(judge: StockJudge, stack: np.ndarray, chosen: np.ndarray) -> Loss:
    """A squared error depends on the rows only through the products of the members' errors, so one pass is enough."""
    assert judge.row_terms
    power, products = judge.row_terms[1], []
    for target in judge.targets.values():
        rows, truth = np.flatnonzero(target.known & chosen), target.truth[chosen[target.known]]
        parts = (slice(start, start + _ROWS_AT_A_TIME) for start in range(0, len(rows), _ROWS_AT_A_TIME))
        errors = (stack[:, rows[part], target.places[0]] - truth[part] for part in parts)
        if len(rows):
            products.append(sum(error @ error.T for error in errors) / len(rows))
    matrices = np.reshape(products, (-1, len(stack), len(stack)))
    return lambda weights: as_loss(judge.cfg, float(np.mean((matrices @ weights @ weights).clip(min=0) ** power)))
