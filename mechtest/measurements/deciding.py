"""Sampling until the evidence is in."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import FrameType
from typing import Any, TypeVar

import numpy as np
from scipy.special import ndtri

from mechtest.core import Estimate, Evidence, MechtestError, NotApplicable, Verdict, recording
from mechtest.core.looks import Looks
from mechtest.core.witness import Witness, current_witness, witnessed
from mechtest.prompts.records import Records
from mechtest.stats import Units, units_of
from mechtest.stats.curves import curve
from mechtest.stats.looks import levels, sizes
from mechtest.stats.power import POWER
from mechtest.stats.unseen import with_an_unseen_unit

Prompts = TypeVar("Prompts")


@dataclass
class Stopping:
    """Where a sample stopped: its units, and what divides alpha there. A `final` one allows no further look."""

    count: int
    looks: float = 1.0
    final: bool = False


def decide(test: Callable[[Prompts], Evidence], prompts: Prompts, *, start: int = 16) -> Evidence:
    """Evidence from as few of the prompts as it takes.

    `test` is given `start` units, then twice as many, and so on, until it is decided or the prompts run out. The units
    come in a random order from the run's seed, and the interval and p-value allow for every look. A look before the
    last also allows for a rare kind of unit that it has not seen. `prompts` is `Pairs`, `Texts`, `Questions`, or an
    array with a row for each unit. Join several comparisons with `&` and `|`.

        assert decide(lambda pairs: patch(model, pairs, heads) > 0.5, confirm)
    """
    if not (isinstance(start, int) and start >= 2):
        raise MechtestError(f"start is {start!r}; expected a number of units, 2 or more.")
    order, first = _shuffled(prompts.fresh() if isinstance(prompts, Records) else prompts)
    counts, witness, record = sizes(start, len(order)), current_witness(), recording.current()
    kept, history = (list(record.notes), list(record.attachments)), dict[int, Estimate]()
    looks, faults, stopping = record.looks, record.faults, Stopping(len(order))
    # Beside a baseline, the sample starts where the baseline's stopped.
    given, choices = recording.chosen("stopping", len(order), (stopping,))[0], record.choices
    with recording.growing() as sample:
        for count, level in zip(counts, levels(counts, witness.alpha), strict=True):
            if given is not stopping and count < given.count:
                continue
            stopping.count, stopping.looks, record.choices = count, witness.alpha / level, dict(choices)
            # What an earlier look said of its few prompts no longer holds.
            record.notes[:], record.attachments[:] = kept
            record.looks, record.faults = looks | Looks(), dict(faults)
            sample.calls.clear()
            try:
                evidence = _look(test, first(np.concatenate(order[:count])), witness)
            except NotApplicable:
                if count == counts[-1]:
                    raise
                continue
            evidence = evidence.map_comparisons(partial(_at_level, witness.alpha / level, count < counts[-1]))
            evidence = evidence.after_looking(partial(_tries, witness, len(order)))
            history[count] = evidence.estimate
            if evidence.verdict is not Verdict.INCONCLUSIVE or given.final:
                break
    figure = curve(history, f"{evidence.estimate.name}, at each look")
    recording.keep(figure := figure | {"xlabel": "units", "threshold": list(evidence.threshold)})
    recording.note(account := _account(evidence, count, counts, level))
    evidence = evidence.remarked(account, figure, len(order))
    witness.made(evidence)
    return evidence


def _shuffled(prompts: Any) -> tuple[list[Any], Callable[[Any], Any]]:
    """The rows of each unit, in a seeded order, and what takes some rows."""
    units: Units | None
    take: Callable[[Any], Any]
    if isinstance(prompts, Records):
        units, take = prompts.units, lambda rows: prompts.with_records(prompts[row] for row in rows.tolist())
    elif hasattr(prompts, "shape") and prompts.shape:
        units, take = units_of(prompts), getattr(prompts, "iloc", prompts).__getitem__
    elif isinstance(prompts, list | tuple | range):
        units, take = None, lambda rows: [prompts[row] for row in rows.tolist()]
    else:
        raise MechtestError(f"decide takes Pairs, Texts, Questions or an array of units; got {prompts!r:.60}.")
    if not len(prompts):
        raise NotApplicable("There are no units to decide on.")
    labels = np.arange(len(prompts)) if units is None else np.unique(units.labels, return_inverse=True)[1]
    rows = np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1])
    return [rows[unit] for unit in np.random.default_rng(recording.current().seed).permutation(len(rows))], take


class _Unjudged(Witness):
    """Inside `test`, evidence does not yet allow for the other looks, so it may not steer anything."""

    def __init__(self, outer: Witness) -> None:
        self.alpha, self.outer = outer.alpha, outer

    def asked(self, evidence: Evidence, caller: FrameType) -> bool:
        raise MechtestError(
            "Inside `decide`, return the evidence without asking whether it is true. Write `&`, `|` and `~` for "
            "`and`, `or` and `not`, and `(e > a) & (e < b)` or `e.within(a, b)` for a chain."
        )

    def read(self, estimate: Estimate, what: str, caller: FrameType) -> None:
        self.outer.read(estimate, what, caller)


def _tries(witness: Witness, total: int, estimate: Estimate) -> int:
    """A plain array is known by its length, and what was read of the whole spends a part of it too."""
    whole = estimate if estimate.links or estimate.is_exact else replace(estimate, n=total)
    return max(witness.tries(estimate), witness.tries(whole))


def _at_level(factor: float, early: bool, evidence: Evidence) -> Evidence:
    """One comparison, judged at alpha / factor."""
    estimate = with_an_unseen_unit(evidence.estimate, evidence.threshold) if early else evidence.estimate
    return evidence.with_estimate(estimate.widened(factor))


def _look(test: Callable[[Any], Evidence], some: Any, witness: Witness) -> Evidence:
    with witnessed(_Unjudged(witness)):
        evidence = test(some)
    if not isinstance(evidence, Evidence):
        raise MechtestError(
            f"decide needs a function that returns a comparison, as in `lambda pairs: logit_diff(model, pairs) > 0`; "
            f"it gave {evidence!r:.60}."
        )
    return evidence


def _account(evidence: Evidence, count: int, counts: list[int], level: float) -> str:
    looks = f"look {counts.index(count) + 1} of at most {len(counts)}"
    if evidence.verdict is not Verdict.INCONCLUSIVE or count < counts[-1]:
        return f"It took {count:,} of {counts[-1]:,} units, at {looks}. The interval allows for every look."
    needed = evidence.growth_needed * (1 + ndtri(POWER) / ndtri(1 - level / 2)) ** 2 * count
    if not needed < 1e6:
        return f"All {count:,} units were used. At this effect, a million more would not give {POWER:.0%} power."
    more = max(1, math.ceil(float(f"{needed - count:.2g}")))
    return f"All {count:,} units were used. At this effect, about {more:,} more would give {POWER:.0%} power."
