"""95% confidence intervals over prompts.

The samples of one prompt are not independent, so each prompt counts once, with the mean of its samples.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, variance
from typing import NamedTuple

from scipy.special import stdtrit

UPPER_QUANTILE = 0.975
NORMAL_QUANTILE = NormalDist().inv_cdf(UPPER_QUANTILE)


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


def estimate_mean(scores: Sequence[float]) -> Estimate:
    """Returns Wilson's interval, which also holds where nearly all answers are right or nearly all are wrong.

    Scores outside 0 to 1 are scaled into that range. For scores that are spread out, this comes to Student's interval.
    """
    lowest = min(0, *scores)
    span = max(1, *scores) - lowest
    shares = [(score - lowest) / span for score in scores]
    low, high = _wilson_interval(fmean(shares), _effective_count(shares))
    return Estimate(fmean(scores), lowest + span * low, lowest + span * high)


def estimate_difference(scores: Sequence[float], baseline: Sequence[float]) -> Estimate:
    """Returns the mean of `scores` minus `baseline`, which are of the same prompts.

    Two models often differ on only a few prompts, and the plain interval is then too narrow. So this adds one
    imaginary prompt on which each model wins, as Bonett and Price (2012) do for right and wrong answers.
    """
    differences = [score - other for score, other in zip(scores, baseline, strict=True)]
    sizes = [abs(difference) for difference in differences if difference]
    usual_win = math.sqrt(fmean(size**2 for size in sizes)) if sizes else max(1, max(scores) - min(scores))
    padded = [*differences, usual_win, -usual_win]
    quantile = _student_quantile(len(padded)) if len(set(sizes)) > 1 else NORMAL_QUANTILE
    margin = quantile * math.sqrt(variance(padded) / len(padded))
    return Estimate(fmean(differences), fmean(padded) - margin, fmean(padded) + margin)


def _student_quantile(count: int) -> float:
    return float(stdtrit(count - 1, UPPER_QUANTILE))


def _effective_count(shares: Sequence[float]) -> float:
    """Returns how many right or wrong answers would give as precise a mean (Korn and Graubard, 1998)."""
    count = len(shares)
    if set(shares) <= {0, 1} or count == 1 or not variance(shares):
        return count
    mean = fmean(shares)
    for_few_prompts = (NORMAL_QUANTILE / _student_quantile(count)) ** 2
    return mean * (1 - mean) / (variance(shares) / count) * for_few_prompts


def _wilson_interval(mean: float, count: float) -> tuple[float, float]:
    added = NORMAL_QUANTILE**2
    centre = (count * mean + added / 2) / (count + added)
    margin = NORMAL_QUANTILE * math.sqrt(count * mean * (1 - mean) + added / 4) / (count + added)
    return max(centre - margin, 0.0), min(centre + margin, 1.0)
