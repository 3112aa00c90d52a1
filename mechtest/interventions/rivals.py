"""A choice of sites, against random ones of the same make."""

import random
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from mechtest.core import Estimate, MechtestError, recording
from mechtest.interventions.circuits import Circuit
from mechtest.interventions.contrast import Contrast, Way
from mechtest.measurements.metrics import MetricLike
from mechtest.model.model import Model
from mechtest.prompts import Pairs
from mechtest.sites import At, Direction, Feature, Site, listed, named, one_place, spend_if_selected_on
from mechtest.stats import share_beaten
from mechtest.stats.draws import distinct_draws


def beats_random(
    model: Model,
    pairs: Pairs,
    sites: str | Iterable[str],
    *,
    draws: int = 100,
    at: At = "last",
    direction: Way = "denoise",
    metric: MetricLike = None,
) -> Estimate:
    """The share of random rivals whose joint patch has less effect than that of the sites.

    A head's or a neuron's rival is another of its layer, a stream's is the same in another layer, a feature's is
    another that is active on these pairs, and a direction's is a random one of its rank in its site. Edges are held
    against random circuits at all positions: kept alone, or with direction="noise" knocked out. It gives an `Estimate`,
    and the options are those of `patch`.

    Its n counts the distinct rivals drawn, of which there may be fewer than `draws`. The pairs are held fixed.

        assert beats_random(model, confirm, ["L9H9", "L9H6"]) > 0.9
    """
    given = [sites] if isinstance(sites, str) else list(sites)
    if (circuit := Circuit(given)).edges:
        return (circuit.necessity if direction == "noise" else circuit.sufficiency)(
            model, pairs, metric=metric, draws=draws
        )
    contrast = Contrast(model, pairs, one_place(at), direction, metric)
    chosen = contrast.experiment.shape.sites(given)
    spend_if_selected_on(model.name, chosen, pairs)
    pools: dict[tuple[Site, ...], int] = defaultdict(int)
    for site in (site for site in chosen if not isinstance(site, Direction)):
        pools[tuple(rival for rival in _alike(model, contrast, site) if rival not in chosen)] += 1
    if any(len(pool) < count for pool, count in pools.items()):
        raise MechtestError(f"Too few other sites are like {listed(chosen)}. Choose at most half of any layer's.")

    def draw(rng: random.Random) -> tuple[Site, ...]:
        return tuple(sorted(site for pool, count in pools.items() for site in rng.sample(pool, count)))

    rivals = distinct_draws(draw, draws) if pools or draws < 1 else [()] * draws
    rng = np.random.default_rng(recording.current().seed)
    for site in (site for site in chosen if isinstance(site, Direction)):
        if site.rank == (width := site.vectors.shape[1]):
            raise MechtestError(f"There is nothing to compare {site} with: it needs a rank below {width}.")
        rivals = [(*rival, Direction.spanning(site.site, rng.standard_normal((site.rank, width)))) for rival in rivals]
    effects, gap = contrast.effects([contrast.patch(patched) for patched in (chosen, *rivals)])
    chosen_share, *others = contrast.shares(effects, gap, contrast.noun)
    nouns = {_noun(site) for site in chosen}
    quantity = f"share of random {nouns.pop() if len(nouns) == 1 else 'sites'} beaten"
    name = named(quantity, chosen, contrast.conditions(at), "by")
    return share_beaten(chosen_share > np.array(others), name)


def _alike(model: Model, contrast: Contrast, site: Site) -> list[Site]:
    shape = contrast.experiment.shape
    if isinstance(site, Feature):
        activations = model.read_activations(contrast.pairs, site.taking(None), contrast.at)
        return [site.taking([index]) for index in np.flatnonzero(np.asarray(activations).any(axis=(0, 1))).tolist()]
    if site.unit is None:
        return [Site(layer, site.component) for layer in range(shape.layers)]
    return [Site(site.layer, site.component, unit) for unit in range(shape.units(site.component, site.layer))]


def _noun(site: Site) -> str:
    if isinstance(site, Direction | Feature):
        return "directions" if isinstance(site, Direction) else "features"
    return "layers" if site.unit is None else "neurons" if site.component == "post" else "heads"
