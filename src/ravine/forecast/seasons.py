"""Which seasons a series has, and the shape of each."""

from collections.abc import Sequence

import numpy as np

from ravine.forecast.spikes import find_spikes

COMMON = (4, 7, 12, 24, 52)
LONGEST_SEARCHED = 2000
# Evidence, in standard deviations. A period found by searching has had many chances to look good.
EXPECTED, SEARCHED = 3.5, 7.0
CYCLES_REMEMBERED = 0.33  # as a share of all the cycles
SHRINKAGE = 1.25
OUTLIER = 4.5  # in median absolute residuals


def find_seasons(y: np.ndarray, main: int | None, usual: Sequence[int] = ()) -> tuple[int, ...]:
    """The periods, main one first. `usual` are the calendar's, such as 24 and 168 for hours."""
    if main == 1:
        return ()
    seasons = [main] if main else []
    seasons += [m for m in usual if len(y) >= 2 * m and m > (main or 1)]
    if len(y) < 8 or (main and len(y) < 14 * main):
        return tuple(seasons)
    y = bridge(y[-5 * LONGEST_SEARCHED :])
    views = [y, np.log(y)] if y.max() > 2 * y.min() > 0 else [y]
    if (spikes := find_spikes(y)).any():  # they may be the season, or they may hide it
        views[:0] = [bridge(np.where(spikes, np.nan, view)) for view in views]
    x = _detrend(y)
    searches = (_search(_detrend(view), seasons) for view in views)
    if not main and (found := next(filter(None, searches), None)):
        seasons = [found, *(m for m in seasons if m > 2 * found)]
    if len(seasons) == 1:
        first = seasons[0]
        longer = 365 if first == 7 else 7 * first
        # Weeks of hours are so usual that the readouts are given their lags on no evidence.
        if len(x) >= 2 * longer and (first % 24 == 0 or _evidence(x, longer, first) > SEARCHED):
            seasons.append(longer)
    return tuple(seasons)


def seasonal_profile(x: np.ndarray, period: int) -> tuple[np.ndarray, float]:
    """The season's shape, by t mod period, and how many parameters it has cost.

    Recent cycles count more and outliers less. Each octave of harmonics then shrinks toward zero
    as far as noise could explain it (James and Stein), so a season that is absent does no harm.
    """
    if len(x) < 2 * period:
        return np.zeros(period), 0.0
    cycles = -(-len(x) // period)
    present = np.arange(cycles * period).reshape(cycles, period) >= -len(x) % period
    table = np.zeros((cycles, period))
    table[present] = x - moving_average(x, period)
    mean = table.sum(0) / present.sum(0)
    residuals = (table - mean) * present
    limit = OUTLIER * np.partition(np.abs(residuals[present]), len(x) // 2)[len(x) // 2]
    residuals = np.minimum(np.maximum(residuals, -limit), limit)
    memory = max(0.8, 1 - 1 / (CYCLES_REMEMBERED * cycles))
    weights = present * memory ** np.arange(cycles)[::-1, None]
    weights /= weights.sum(0)

    spectra = np.fft.rfft(np.vstack([mean + (weights * residuals).sum(0), residuals]))[:, 1:]
    harmonics, noise = spectra[0], (np.abs(spectra[1:]) ** 2).sum(0) / (len(x) / period - 1)
    noise *= (weights**2).sum() / period
    octaves = np.log2(np.arange(len(harmonics)) + 1).astype(int)
    power = np.bincount(octaves, np.abs(harmonics) ** 2) + 1e-30
    kept = np.maximum(0, 1 - SHRINKAGE * np.bincount(octaves, noise) / power)[octaves]
    profile = np.fft.irfft(np.append(0, kept * harmonics), period)
    return profile[(np.arange(period) - len(x)) % period], 2 * kept.sum()


def bridge(y: np.ndarray) -> np.ndarray:
    """Straight lines across the gaps."""
    seen = ~np.isnan(y)
    return y if seen.all() else np.interp(np.arange(len(y)), np.flatnonzero(seen), y[seen])


def without_phase_means(x: np.ndarray, period: int) -> np.ndarray:
    phase = np.arange(len(x)) % period
    return x - (np.bincount(phase, x) / np.bincount(phase))[phase]


def moving_average(x: np.ndarray, period: int) -> np.ndarray:
    """Centred, over one period, and continued in a straight line where it runs out."""
    sums = np.concatenate([[0], np.cumsum(x)])
    means = (sums[period:] - sums[:-period]) / period
    if period % 2 == 0:
        means = (means[1:] + means[:-1]) / 2
    reach = min(period, len(means) - 1)
    steps = np.arange(1, period // 2 + 1) / reach
    before = means[0] - (means[reach] - means[0]) * steps[::-1]
    return np.concatenate([before, means, means[-1] + (means[-1] - means[-1 - reach]) * steps])


def _detrend(y: np.ndarray) -> np.ndarray:
    y = (y - y[-1]) / (np.ptp(y) or 1)
    time = np.arange(len(y)) - (len(y) - 1) / 2
    return y - y.mean() - time * (time @ y) / (time @ time)


def _search(x: np.ndarray, known: Sequence[int]) -> int | None:
    """The period with the most evidence, if it has enough and the calendar's does not do."""
    if np.ptp(x) < 1e-9:
        return None
    longest = min(len(x) // 2, LONGEST_SEARCHED)
    periods = {m for m in (*COMMON, *known, *_peaks(x), *_peaks(np.diff(x))) if 2 <= m <= longest}
    plain = _surprise(x, 1)
    evidence = {m: _evidence(x, m, 1, plain) for m in sorted(periods)}
    enough = [m for m in evidence if evidence[m] > (EXPECTED if m in COMMON else SEARCHED)]
    best = max(enough, key=evidence.__getitem__, default=None)
    if best is None or any(evidence.get(m, 0) > EXPECTED or m % best == 0 for m in known[:1]):
        return None
    if any(abs(best - m) < 0.1 * m for m in known):
        return None
    return best // 7 if best % 7 == 0 and best // 7 in enough else best


def _peaks(x: np.ndarray) -> list[int]:
    """The highest peaks of the autocorrelation, and multiples of the strongest wave's length."""
    size = 8 << len(x).bit_length()  # the padding resolves frequencies finely
    power = np.abs(np.fft.rfft(x - x.mean(), size)) ** 2
    wave = size / (1 + power[1:].argmax())
    correlation = np.fft.irfft(power)[: len(x) // 2 + 2]
    middle = correlation[1:-1]
    lags = 1 + np.flatnonzero((middle > correlation[:-2]) & (middle >= correlation[2:]))
    highest = lags[np.argsort(-correlation[lags])[:2]]
    return [*highest.tolist(), round(wave), round(2 * wave)]


def _evidence(x: np.ndarray, period: int, shorter: int, before: float | None = None) -> float:
    """How much better `period` predicts than `shorter` does, in standard deviations of chance."""
    before = _surprise(x, shorter) if before is None else before
    gain = len(x) * np.log(before / max(_surprise(x, period), 1e-6 * before))
    return gain / np.sqrt(2 * (period - shorter) * len(x) / (len(x) - period))


def _surprise(x: np.ndarray, period: int) -> float:
    """The variance left by a mean for each phase and the last value, in levels or in steps."""
    variances = []
    for series in (x, x[1:] - x[:-1]):
        rest = without_phase_means(series, period)
        now, last = rest[1:], rest[:-1]
        left = now @ now - (now @ last) ** 2 / (last @ last + 1e-30)
        variances.append(left / max(len(now) - period - 1, 0.5))
    return max(min(variances), 1e-20)
