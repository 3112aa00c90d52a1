"""Heads, neurons, streams and attention patterns, by address."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mechtest.core import MechtestError, NotApplicable, Origin, nearest
from mechtest.core.names import Name, abridged
from mechtest.core.recording import Selection

if TYPE_CHECKING:
    from torch import Tensor

STREAMS = ("resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post")
#: The order in which a block computes each kind of site.
STAGES = {"resid_pre": 0, "pattern": 1, "z": 1, "attn_out": 1, "resid_mid": 2, "post": 3, "mlp_out": 3, "resid_post": 4}

#: A layer and one of STREAMS, "z" (all heads), "post" (all neurons), "q", "k", "v" or "pattern".
Point = tuple[int, str]


@dataclass(frozen=True)
class Spared:
    """The positions that a site leaves alone: the first few, some tokens, and maybe all special ones."""

    first: int = 0
    special: bool = False
    tokens: tuple[int, ...] = ()


class Site(str):
    """A canonical address such as "L24H5", with its `layer` and, for a head or a neuron, its `unit`."""

    layer: int
    component: str
    unit: int | None
    #: How a sweep or a fit chose this site, if one did.
    chosen: Selection | None = None
    spared: Spared | None = None

    def __new__(cls, layer: int, component: str, unit: int | None = None) -> Site:
        text = f"L{layer}" + ("" if unit is None else f"{'N' if component == 'post' else 'H'}{unit}")
        site = super().__new__(cls, text if unit is not None and component in ("z", "post") else f"{text}.{component}")
        site.layer, site.component, site.unit = layer, component, unit
        return site

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.layer, self.component, self.unit

    @property
    def address(self) -> str:
        return str(self)

    @property
    def point(self) -> Point:
        return self.layer, self.component

    @property
    def stage(self) -> tuple[int, int]:
        return self.layer, STAGES[self.component]


class Subspace(Site):
    """A part of a site, with coordinates of its own. Changing them leaves the rest of the site as it is."""

    site: Site
    rank: int
    #: A hash of what defines it, which its name does not show.
    fingerprint: str

    @classmethod
    def inside(cls, site: Site, name: str, rank: int, fingerprint: str) -> Any:
        part = str.__new__(cls, name)
        part.layer, part.component, part.unit = site.layer, site.component, site.unit
        part.site, part.rank, part.fingerprint = site, rank, fingerprint
        return part

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Subspace) and (self.site, self.fingerprint) == (other.site, other.fingerprint)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    @property
    def family(self) -> object:
        """Subspaces of one family are changed together, as `_joined`."""
        return self.site, type(self)

    def joined(self, others: Sequence[Subspace]) -> Subspace:
        raise NotImplementedError

    def check(self, shape: Shape) -> None:
        """Refuse a model that this does not fit."""
        raise NotImplementedError

    def slopes(self, activation: Tensor, reading: Tensor) -> Tensor:
        """[..., rank]: how a reading [..., width] of the site changes with each coordinate."""
        return self.coordinates(reading)

    def coordinates(self, activation: Tensor) -> Tensor:
        """[..., width] as [..., rank]."""
        raise NotImplementedError

    def displacement(self, activation: Tensor, change: Tensor) -> Tensor:
        """What to add to `activation` [..., width] for a change [..., rank] in the coordinates."""
        raise NotImplementedError


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    head_width: int
    neurons: int
    width: int
    #: Whether attention and the MLP of a block read the same input.
    parallel: bool = False
    #: Whether what attention and the MLP give is changed, as by a norm, before it is added to the residual.
    normed_outputs: bool = False
    #: Whether its norms take the mean away.
    layer_norms: bool = False
    #: Whether a token attends to later ones too.
    both_ways: bool = False
    #: Whether each half of a block ends in a norm, so that the residual is no sum of parts.
    post_norm: bool = False
    model: str = ""
    #: The model's name on the hub, if it came from there.
    hub_name: str = ""
    origin: Origin | None = None
    #: Each layer's neurons, if they are not equally many. `neurons` is then the most, and a sweep has NaN for the rest.
    widths: tuple[int, ...] = ()

    def site(self, given: object) -> Site:
        """Parse an address and check it against the model's range."""
        site = parse(given)
        if not 0 <= site.layer < self.layers:
            raise MechtestError(f"There is no {site}: the model has layers 0 to {self.layers - 1}.")
        noun, count = "neurons" if site.component == "post" else "heads", self.units(site.component, site.layer)
        if site.unit is not None and site.unit >= count:
            which = "that" if self.widths else "each"
            raise MechtestError(f"There is no {site}: {which} layer has {noun} 0 to {count - 1}.")
        if site.component == "resid_mid" and self.parallel:
            raise MechtestError(
                f"There is no {site}: this model's attention and MLP run in parallel, and both read "
                f"L{site.layer}.resid_pre. Use that, or L{site.layer}.resid_post."
            )
        if isinstance(site, Subspace):
            site.check(self)
        return site

    def sites(self, given: str | Iterable[str]) -> list[Site]:
        several = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        sites = list(dict.fromkeys(self.site(address) for address in several))
        if not sites:
            raise MechtestError("The list of sites is empty. Name at least one, such as 'L0H0'.")
        return sites

    def require_additive(self, method: str) -> None:
        if self.post_norm:
            raise NotApplicable(
                f"{method} needs a residual that is a sum of parts, read by a linear map. {self.model} is a masked "
                "model, which norms after each block and has a head that is not linear. `patch_path` is exact there."
            )

    def units(self, component: str, layer: int | None = None) -> int:
        """In a layer, or in the layer that has the most."""
        neurons = self.widths[layer] if self.widths and layer is not None else self.neurons
        return {"z": self.heads, "pattern": self.heads, "post": neurons}.get(component, 1)

    def point_width(self, point: Point) -> int:
        layer, component = point
        return {"z": self.heads * self.head_width, "post": self.units("post", layer)}.get(component, self.width)

    def with_gaps(self, table: Any, component: str) -> Any:
        """A table [layer, unit], with NaN where a layer has no such neuron."""
        table = table.copy()
        for layer, width in enumerate(self.widths[: len(table)] if component == "post" else ()):
            table[layer, width:] = math.nan
        return table

    def width_of(self, site: Site) -> int:
        """How many numbers the site has at each position."""
        if site.component == "pattern":
            raise MechtestError(f"{site} has a row for each query and no fixed width. Read it with `model.attention`.")
        if isinstance(site, Subspace):
            return site.rank
        return self.point_width(site.point) // (1 if site.unit is None else self.units(site.component, site.layer))

    def columns(self, site: Site) -> slice:
        """The part of its point's flattened activation that the site lies in."""
        if site.unit is None:
            return slice(None)
        size = self.head_width if site.component == "z" else 1
        return slice(site.unit * size, (site.unit + 1) * size)

    def all_heads(self) -> list[Site]:
        return [Site(layer, "z", head) for layer in range(self.layers) for head in range(self.heads)]


def parse(given: object) -> Site:
    if isinstance(given, Site):
        return given
    if not isinstance(given, str):
        raise MechtestError(f"A site is text, such as 'L9H10' or '9.10'; got {given!r:.80}. Put it in quotes.")
    text = given.strip().lower()
    if match := re.fullmatch(r"(?:l|layer)?(\d+)(?:h|head|\.)(\d+)(\.pattern)?", text):
        return Site(int(match[1]), "pattern" if match[3] else "z", int(match[2]))
    if match := re.fullmatch(r"(?:l|layer)(\d+)(?:n|neuron|index)(\d+)", text):
        return Site(int(match[1]), "post", int(match[2]))
    match, components = re.fullmatch(r"(?:l|layer)?(\d+)\.(\w+)", text), (*STREAMS, "pattern", "z", "post", "neurons")
    if match and match[2] in components:
        return Site(int(match[1]), "post" if match[2] == "neurons" else match[2])
    guess = nearest(text, [f"L{match[1]}.{component}" for component in components]) if match else ""
    raise MechtestError(
        f"{given!r} is not a site.{guess} Write a head as L3H5, its attention as L3H5.pattern, a neuron as L3N120, "
        f"all of a layer's as L3.neurons, or L3 and one of .{', .'.join(STREAMS)}."
    )


#: A site, or in a sweep by position a site and a position.
Place = Site | tuple[Site, int]


def _in_order(places: Iterable[Place]) -> list[tuple[Site, int | None]]:
    """In the model's order, so that a near-tie in a ranking does not rename an estimate."""
    keys = [(place, None) if isinstance(place, Site) else place for place in places]
    return sorted(
        keys, key=lambda key: (key[0].layer, key[0].component, key[0].unit or 0, key[1] or 0, len(key[0]), key[0])
    )


def listed(places: Iterable[Place]) -> str:
    return abridged([site if position is None else f"{site} at {position}" for site, position in _in_order(places)])


def addresses(places: Iterable[Place]) -> list[str]:
    return [site.address for site, _ in _in_order(places)]


def named(quantity: str, places: Sequence[Place], conditions: Name, joiner: str = "of") -> Name:
    return conditions.measuring(quantity, addresses(places), f"{quantity} {joiner} {listed(places)}")
