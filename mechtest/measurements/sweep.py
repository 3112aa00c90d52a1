"""One measurement repeated over every site of a kind."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from mechtest.core import Attachment, Estimate, MechtestError, Name, check_choice, recording
from mechtest.figures import display
from mechtest.figures.display import notebook_html
from mechtest.prompts import Pairs, Texts
from mechtest.runtime.experiments import Experiment
from mechtest.sites import links, select, spend_if_selected_on
from mechtest.sites.addresses import Shape, Site, Subspace, addresses, listed
from mechtest.stats import Array, Sample, Units, mean, paired_ratio, share_of
from mechtest.stats.shuffles import moved, other_entries, stream

COMPONENTS = {"heads": "z", "neurons": "post", "resid": "resid_pre", "attn": "attn_out", "mlp": "mlp_out"}

#: A site, or in a sweep by position a (site, position).
Key = str | tuple[str, int]
Index = tuple[int, ...]

WIDEST_HEAT_MAP = 256
MOST_MARKS = 32
#: An interval takes a millisecond, so a larger table goes without.
MOST_INTERVALS = 5000


By = Literal["value", "abs"]


def ranking(values: Array, by: By) -> Array:
    """Costs, of which the lowest is the top."""
    check_choice("by=", by, ("value", "abs"))
    return -np.abs(values) if by == "abs" else -values


def summed_by_unit(columns: Tensor, units: int) -> Tensor:
    """[..., width] as [..., unit]. A layer with fewer neurons than `units` has zeros for the others."""
    return pad(columns, (0, max(0, units - columns.shape[-1]))).unflatten(-1, (units, -1)).sum(dim=-1)


@dataclass(frozen=True)
class Effects:
    """The values by prompt of a sweep's entry at an index: those that are known, or else measured when asked for."""

    known: Callable[[Index], Array | None] | None = None
    later: Callable[[Index], Array] | None = None

    def __call__(self, index: Index) -> Array:
        if self.known and (effects := self.known(index)) is not None:
            return effects
        if self.later is None:
            raise MechtestError("This site was not measured before the sweep was copied, and a copy has no model.")
        return self.later(index)

    def __reduce__(self) -> tuple[Any, ...]:
        return Effects, (self.known,)


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """`values` is [layer, head], [layer, neuron], [layer] or one of those by position; `sweep[site]` is an Estimate."""

    table: Array
    #: Of its entries, before a site is added.
    name: Name
    component: str
    model_shape: Shape
    prompts: Pairs | Texts | None
    _effects: Effects
    #: What the effects are a share of, per pair.
    gap: Array | None = None
    tokens: list[str] | None = None
    guesses: Array | None = field(default=None, kw_only=True)
    limits: tuple[float, float] = field(default=(-np.inf, np.inf), kw_only=True)
    #: Where each value is the share of a unit's trials that succeeded, the share that guessing would give.
    chance: float | None = field(default=None, kw_only=True)

    @classmethod
    def of_means(cls, experiment: Experiment, name: Name, component: str, table: Array) -> Sweep:
        """From each entry's value on each prompt, with the prompt as the last axis."""
        means, effects = table @ experiment.units.weights, Effects(table.__getitem__)
        return cls(means, name, component, experiment.shape, experiment.prompts, effects)

    @property
    def values(self) -> Array:
        """Whoever reads these can choose any site by them, so none can then be tested on the same prompts."""
        return self._handed_over(self.table)

    @property
    def approximate(self) -> Array | None:
        """In a screened sweep, the approximate values that chose which sites to patch."""
        return None if self.guesses is None else self._handed_over(self.guesses)

    def measured(self) -> dict[Index, Array]:
        """The values by prompt of each entry that needs no more measuring."""
        known = self._effects.known or (lambda _: None)
        return {index: own for index in np.ndindex(self.table.shape) if (own := known(index)) is not None}

    def _handed_over(self, table: Array) -> Array:
        select(self.model_shape.model, self.component, None, self.prompts)
        self._keep_for_a_gate()
        return moved(table, rng) if (rng := stream("maybe sites", *self._identity)) else table

    @property
    def _identity(self) -> list[object]:
        """What tells its random draws from those of another sweep, on any processor."""
        return [self.name, sorted(links(self.prompts)) if self.prompts else []]

    def top(self, k: int, *, by: By = "value", layers: Iterable[int] | None = None) -> list[Any]:
        """The k largest sites by "value" or by "abs", in any layer or in some; by position, (site, position) pairs."""
        return self._ranked(ranking(self.table, by), k, by, layers)

    def bottom(self, k: int, *, layers: Iterable[int] | None = None) -> list[Any]:
        """The k sites with the most negative values."""
        return self._ranked(self.table, k, "bottom", layers)

    def above(self, threshold: float) -> list[Any]:
        """The sites whose value exceeds a threshold, largest first."""
        return self._ranked(-self.table, int((self.table > threshold).sum()), "value")

    def top_layer(self) -> list[Any]:
        """The sites of the layer whose values have the largest sum."""
        self._require_whole("top_layer")
        layer = int(self.table.reshape(len(self.table), -1).sum(axis=1).argmax())
        if len(self.table) > 1 and (rng := stream("sites", *self._identity)):
            layer = (layer + rng.randrange(1, len(self.table))) % len(self.table)
        return self._selected([(layer, *rest) for rest in np.ndindex(self.table.shape[1:])])

    def __getitem__(self, key: Key) -> Estimate:
        if not (self.prompts and self.gap is None and self.limits == (0, 1)):
            return replace(self.total([key]), limits=self.limits)
        (index,) = self._indices([key])
        name, units = self._named([index], []), self._units(self.prompts)
        if self.chance is None:
            estimate = mean(self._effects(index), name=name, groups=units, limits=self.limits)
        else:
            estimate = share_of(units, self._effects(index), name, chance=self.chance)
        return replace(estimate, figure=self._marked("confirmation", [index]))

    def __sub__(self, other: Sweep) -> Sweep:
        """Each site's paired difference between two sweeps on the same prompts, as of two models of one shape."""
        if not isinstance(other, Sweep) or (self.component, self.table.shape) != (other.component, other.table.shape):
            raise MechtestError(f"A sweep less another needs the same sites in both; got {self!r} and {other!r:.80}.")
        if list(self.prompts or ()) != list(other.prompts or ()):
            raise MechtestError("A sweep less another is paired, so both need the same prompts, in the same order.")
        effects = Effects(later=lambda index: self._linearised(index) - other._linearised(index))
        if self._effects.later is None and other._effects.later is None:
            table = np.array([effects(index) for index in np.ndindex(self.table.shape)])
            effects = Effects(table.reshape(*self.table.shape, -1).__getitem__)
        name = self.name.joined("less", other.name)
        if self.name.subject == other.name.subject:
            name = self.name.measuring(f"change in {self.name.quantity}", (), f"change in {self.name.subject}")
        limits = self.limits[0] - other.limits[1], self.limits[1] - other.limits[0]
        table = self.table - other.table
        return replace(
            self, table=table, name=name, _effects=effects, gap=None, guesses=None, limits=limits, chance=None
        )

    def _linearised(self, index: Index) -> Array:
        effects = self._effects(index)
        return Sample(self.prompts.units, effects, self.gap, 1.0, False).linearised if self.prompts else effects

    def _named(self, added: list[Index], taken: list[Index], phrase: str = "{}") -> Name:
        shown = listed(map(self._key, added)) + (f" less {listed(map(self._key, taken))}" if taken else "")
        sites, subject = addresses(map(self._key, added + taken)), f"{self.name.subject} of {shown}"
        return self.name.measuring(phrase.format(self.name.quantity), sites, phrase.format(subject))

    def _units(self, prompts: Pairs | Texts) -> Units:
        return replace(prompts.units, origin=self.model_shape.origin)

    def total(self, sites: Iterable[Key], *, minus: Iterable[Key] = ()) -> Estimate:
        """The sum of the sites' separate effects, less those of `minus`. To patch sites jointly, use `patch`."""
        added, taken = self._indices(sites), self._indices(minus, required=False)
        effects = self._sum(added) - self._sum(taken)
        return self._estimate(effects, self.gap, self._named(added, taken), [*added, *taken])

    def share(self, sites: Iterable[Key]) -> Estimate:
        """The sites' summed effect over the summed size of every site's effect."""
        self._require_whole("share")
        if self.component == "post":
            raise MechtestError("share is not offered over neurons. Use total.")
        chosen = self._indices(sites)
        size = np.sum([np.sign(value) * self._effects(index) for index, value in np.ndenumerate(self.table)], axis=0)
        return self._estimate(self._sum(chosen), size, self._named(chosen, [], "share in all {}"), chosen)

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each site: its address, its value, and its interval if it was measured."""
        rows = []
        for index, value in np.ndenumerate(self.values):
            site, *position = key if isinstance(key := self._key(index), tuple) else (key,)
            row = {"site": str(site), "layer": site.layer, **dict(zip(["position"], position, strict=False))}
            row |= {} if site.unit is None else {"neuron" if site.component == "post" else "head": site.unit}
            known = self._effects.known and self.table.size <= MOST_INTERVALS and self._effects.known(index) is not None
            estimate = self._estimate(self._effects(index), self.gap, "", None).as_row() if known else {}
            rows.append(row | dict.fromkeys(("value", "low", "high", "n"), np.nan) | estimate | {"value": value})
        return display.frame(rows)

    def plot(self) -> Any:
        """A matplotlib Figure: a heat map, or a line over the layers."""
        return display.plot(self.figure)

    def __format__(self, spec: str) -> str:
        """With a format, as in f"{sweep:.2f}", the five largest values."""
        top = self.order(-self.table, min(5, int(np.isfinite(self.table).sum())))
        return ", ".join(f"{self._names([index])} {self.table[index]:{spec}}" for index in top) if spec else repr(self)

    @property
    def figure(self) -> Attachment:
        values = self.table if self.guesses is None else self.guesses
        title = self.name + ("" if self.guesses is None else " (approximate)")
        if values.ndim == 3:
            values = np.take_along_axis(values, np.abs(values).argmax(axis=2, keepdims=True), axis=2)[..., 0]
            title += ", at each head's strongest position"
        if values.ndim == 1 or values.shape[1] > WIDEST_HEAT_MAP:
            extremes = {"largest": np.fmax, "smallest": np.fmin}
            series = {self.name.subject: values}
            series = series if values.ndim == 1 else {label: end.reduce(values, 1) for label, end in extremes.items()}
            return {
                "kind": "lines", "title": title, "x": list(range(len(values))), "xlabel": "layer",
                "ylabel": self.name.subject,
                "series": {name: [[value] * 3 for value in line.tolist()] for name, line in series.items()},
            }  # fmt: skip
        across = {"z": "head", "post": "neuron"}.get(self.component, f"position of {self.component}")
        return {
            "kind": "heatmap", "title": title, "values": values.round(4).tolist(), "xlabel": across,
            "ylabel": "layer", "ticks": self.tokens if self.table.ndim == 2 else None,
        }  # fmt: skip

    def __repr__(self) -> str:
        return f"<{self.name.subject}, shape {self.table.shape}, largest at {self._names(self.order(-self.table, 1))}>"

    def _repr_html_(self) -> str:
        top = {self._names([index]): self.table[index] for index in self.order(-self.table, 5)}
        return notebook_html(self.name.subject, self.figure, top)

    def _keep_for_a_gate(self) -> None:
        if (record := recording.current()).terms.gate:
            record.sweeps[str(self.name), self.prompts and links(self.prompts)] = self

    def _marked(self, role: str, indices: list[Index]) -> Attachment:
        """The figure, with the sites that were chosen on its prompts, or tested on them."""
        self._keep_for_a_gate()
        prompts = f"{len(self.prompts)} {self.prompts.noun.lower()}s" if self.prompts else "the weights"
        return self.figure | {"role": role, "on": prompts, "marks": [list(index[:2]) for index in indices[:MOST_MARKS]]}

    def _estimate(self, effects: Array, over: Array | None, name: str, shown: list[Index] | None) -> Estimate:
        """With no sites to show, it has neither a figure nor templates."""
        plain = shown is None
        if self.prompts is None:
            # Read from the weights: there is no sampling, so the value is exact.
            value = float(effects[0] if over is None else effects[0] / over[0])
            return Estimate(value, value, value, 1, name, figure=self._marked("confirmation", shown or []))
        units = self._units(self.prompts).without_templates() if plain else self._units(self.prompts)
        estimator = partial(mean, limits=self.limits if plain and self.limits == (0, 1) else None)
        estimate = (estimator if over is None else partial(paired_ratio, y=over))(effects, name=name, groups=units)
        sparse = plain or (self.guesses is None and np.isnan(self.table).any())
        return estimate if sparse else replace(estimate, figure=self._marked("confirmation", shown or []))

    def _sum(self, indices: list[tuple[int, ...]]) -> Array:
        return np.sum([self._effects(index) for index in indices], axis=0)

    def _require_whole(self, what: str) -> None:
        if np.isnan(self.table).any():
            raise MechtestError(f"{what} needs every site's exact effect. Run the sweep without screen= or only=.")

    def order(self, costs: Array, k: int) -> list[tuple[int, ...]]:
        best = np.argsort(costs, axis=None, kind="stable")[:k]
        return [tuple(map(int, np.unravel_index(flat, costs.shape))) for flat in best]

    def _ranked(self, costs: Array, k: int, way: str, layers: Iterable[int] | None = None) -> list[Any]:
        allowed = np.isin(np.indices(costs.shape)[0], list(range(len(costs)) if layers is None else layers))
        costs = np.where(allowed, costs, np.nan)
        exact = int(np.isfinite(costs).sum())
        if not 0 <= k <= exact:
            raise MechtestError(f"Asked for {k} sites, but the sweep measured {exact}.")
        indices = self.order(costs, k)
        if rng := stream("sites", way, *self._identity):
            drawn = other_entries([int(np.ravel_multi_index(index, costs.shape)) for index in indices], allowed, rng)
            indices = [tuple(map(int, np.unravel_index(flat, costs.shape))) for flat in drawn]
        return self._selected(indices)

    def _key(self, index: tuple[int, ...]) -> Any:
        layer, *rest = index
        site = Site(layer, self.component, rest.pop(0) if self.component in ("z", "post") else None)
        return (site, rest[0] - self.table.shape[-1]) if rest else site

    def name_of(self, index: Index) -> str:
        return self._names([index])

    def _names(self, indices: list[tuple[int, ...]]) -> str:
        return listed(map(self._key, indices))

    def _selected(self, indices: list[tuple[int, ...]]) -> list[Any]:
        indices = list(recording.chosen("sites", (self.name.quantity, self.table.shape), indices))
        keys = [self._key(index) for index in indices]
        recording.keep(self._marked("discovery", indices))
        sites = [key if isinstance(key, Site) else key[0] for key in keys]
        select(self.model_shape.model, self.component, sites, self.prompts)
        return keys

    def _indices(self, keys: Iterable[Key], *, required: bool = True) -> list[tuple[int, ...]]:
        indices = []
        for key in [keys] if isinstance(keys, str) else keys:
            given, *position = key if isinstance(key, tuple) else (key,)
            site = self.model_shape.site(given)
            index = (site.layer, *position) if site.unit is None else (site.layer, site.unit, *position)
            inside = len(index) == self.table.ndim and all(
                isinstance(at, int | np.integer) and -size <= at < size
                for at, size in zip(index, self.table.shape, strict=True)
            )
            if site.component != self.component or isinstance(site, Subspace) or not inside:
                first, last = (
                    self._key(corner)
                    for corner in ((0,) * self.table.ndim, tuple(np.subtract(self.table.shape, 1).tolist()))
                )
                raise MechtestError(f"{key!r} is not in this sweep, which runs from {first!r} to {last!r}.")
            spend_if_selected_on(self.model_shape.model, [site], self.prompts)
            indices.append(tuple(int(at) % size for at, size in zip(index, self.table.shape, strict=True)))
        if required and not indices:
            raise MechtestError("The list of sites is empty. Name at least one.")
        return list(dict.fromkeys(indices))
