"""Find blend weights by hill climbing."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from foldwise.predictions.direction import as_loss
from foldwise.predictions.judge import AnyJudge, StockJudge
from foldwise.workflow.blend.thresholds import Rule, apply_thresholds

Loss = Callable[[np.ndarray], float]  # of the members' weights

_FIRST_STEP = 1 / 2
_SMALLEST_STEP = 1 / 512
_LEAST_GAIN = 1e-7  # relative to the score
_ROWS_AT_A_TIME = 50_000


def weighted_sum(weights: Iterable[float], members: Iterable[np.ndarray]) -> np.ndarray:
    """Fitting and predicting both use this, so they agree to the bit."""
    terms = (weight * values for weight, values in zip(weights, members, strict=True) if weight)
    total = next(terms)
    for term in terms:
        total += term
    return total


def equal_weights(members: int) -> np.ndarray:
    return np.full(members, 1 / members)


def climb(loss: Loss, members: int, smallest_step: float = _SMALLEST_STEP) -> np.ndarray:
    """From the mean or the best member, move one weight at a time while that helps, in ever smaller steps.

    The weights stay at 0 or above and sum to 1.
    """
    weights = min([equal_weights(members), *np.eye(members)], key=loss)
    lowest = loss(weights)
    step = _FIRST_STEP
    while step >= smallest_step:
        before = lowest
        for member in range(members):
            for tried in _neighbours(weights, member, step):
                found = loss(tried)
                if lowest - found > _LEAST_GAIN * abs(found):
                    weights = tried
                    lowest = found
                    break
        if lowest == before:
            step /= 2
    return weights


def _neighbours(weights: np.ndarray, member: int, step: float) -> list[np.ndarray]:
    """The weights with one member's a step higher, and a step lower, where that changes them."""
    if weights[member] == 1:
        return []
    neighbours = []
    for move in (step, -step):
        moved = weights.copy()
        moved[member] = max(0, moved[member] + move)
        if moved[member] != weights[member]:
            neighbours.append(moved / moved.sum())
    return neighbours


def loss_of_weights(judge: AnyJudge, stack: np.ndarray, chosen: np.ndarray, rules: Mapping[str, Rule]) -> Loss:
    """On the rows of `stack` (members x rows x columns) that `chosen` marks."""
    if isinstance(judge, StockJudge) and judge.is_quadratic:
        return _quadratic_loss(judge, stack, chosen)
    columns = judge.columns
    judge = judge.take(chosen)
    if not chosen.all():
        stack = stack.compress(chosen, axis=1)

    def loss(weights: np.ndarray) -> float:
        return judge.loss(apply_thresholds(rules, weighted_sum(weights, stack), columns))

    return loss


def _quadratic_loss(judge: StockJudge, stack: np.ndarray, chosen: np.ndarray) -> Loss:
    """A squared error depends on the rows only through the products of the members' errors, so one pass is enough."""
    assert judge.mean_over_rows
    power = judge.mean_over_rows.power
    by_target = []
    for target in judge.targets.values():
        rows = np.flatnonzero(target.known & chosen)
        if len(rows):
            by_target.append(_mean_error_products(stack[:, :, target.places[0]], rows, target.take(chosen).truth))
    products = np.reshape(by_target, (-1, len(stack), len(stack)))

    def loss(weights: np.ndarray) -> float:
        mean_squares = (products @ weights @ weights).clip(min=0)
        return as_loss(float(np.mean(mean_squares**power)), judge.mode)

    return loss


def _mean_error_products(predicted: np.ndarray, rows: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Members x members. `predicted` is members x all rows, and `truth` that of `rows`."""
    total = np.zeros((len(predicted), len(predicted)))
    for start in range(0, len(rows), _ROWS_AT_A_TIME):
        part = slice(start, start + _ROWS_AT_A_TIME)
        errors = predicted[:, rows[part]] - truth[part]
        total += errors @ errors.T
    return total / len(rows)
