"""Finding a direction, and holding it against random ones."""

from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike
from sklearn.linear_model import LogisticRegression

from mechtest.core import MechtestError, NotApplicable, check_choice, recording
from mechtest.core.recording import Selection
from mechtest.interventions.contrast import Contrast
from mechtest.measurements.probes import labels_of
from mechtest.model.model import Model, experiment_on
from mechtest.model.reading import under_each_answer
from mechtest.prompts import Pairs, Texts
from mechtest.sites import At, one_place
from mechtest.sites.directions import Direction, orthonormal
from mechtest.sites.selection import hashed_links, links
from mechtest.stats import Array, finite
from mechtest.stats.separability import principal_components
from mechtest.stats.shuffles import relabelled
from mechtest.stats.similarity import aligned, linear_map

Method = Literal["means", "logistic", "pca", "das", "das_lower"]


def fit_direction(
    model: Model, prompts: Pairs | Texts, site: str, *, method: Method = "means", at: At = "last", rank: int = 1
) -> Direction:
    """A `Direction` whose `.vectors` [rank, width] are orthonormal, and point to clean or to the last label in order.

    It is found in `site`, at the positions `at`, and has `rank` vectors.

    "means"     the difference of the classes' means. Further vectors follow the pairs' own differences
    "logistic"  a logistic regression's weights. Each further vector is fitted with the earlier ones projected out
    "pca"       the top principal components, which need no labels
    "das"       distributed alignment search: from the means, gradient descent on how nearly a patch along the
                direction gives each corrupt prompt its clean score. It needs pairs
    "das_lower" the same search for the direction whose patch from the corrupt prompt lowers the clean score most. The
                two prompts may then have the same answer

    Pairs with no corrupt prompt contrast their answer with their foil: at="last" reads the token at which the two part,
    and at="generated" the whole of each. Its `scale` is the distance between the classes' means along the first vector,
    or with no labels the standard deviation there.

    The direction remembers its prompts, so a claim cannot test it on them.

        discover, confirm = pairs.split()
        assert patch(model, confirm, fit_direction(model, discover, "L10.resid_pre")) > 0.5
    """
    check_choice("method", method, get_args(Method))
    inside = model.shape.site(site)
    if isinstance(prompts, Pairs) and not prompts.noise and all(pair.corrupt is None for pair in prompts):
        activations = under_each_answer(experiment_on(model, prompts, whole_answers=True, room=1), inside, at)
        recording.current().activations |= links(prompts)
    else:
        activations = np.asarray(model.activations(prompts, inside, at=one_place(at)))
    activations = activations[prompts.units.first]
    unlabelled = method == "pca" and isinstance(prompts, Texts) and any(prompt.label is None for prompt in prompts)
    if unlabelled:
        labels = np.zeros(activations.shape[:-1])
    else:
        kept, labels = relabelled(labels_of(prompts)[prompts.units.first])
        activations = activations[kept]
    if method.startswith("das") and recording.current().terms.control == "labels":
        raise NotApplicable("Alignment search is fitted to the model's own scores, so it has no labels to shuffle.")
    rows = activations.reshape(-1, activations.shape[-1])
    if not (isinstance(rank, int) and 0 < rank <= rows.shape[1]):
        raise MechtestError(f"rank is {rank!r}; expected 1 to {rows.shape[1]}, the width of {inside}.")
    if method.startswith("das") and not isinstance(prompts, Pairs):
        raise MechtestError(
            f"method={method!r} patches one prompt into another, so it needs Pairs. For texts, use 'logistic'."
        )
    classes = np.unique(labels.ravel(), return_inverse=True)[1]
    if method != "pca" and not classes.any():
        raise MechtestError(f"method={method!r} needs two or more labels; every text has the same one.")
    if np.ptp(rows, axis=0).max() <= 1e-6 * np.abs(rows).max():
        raise NotApplicable(f"{inside} is the same on every prompt, so it has no direction to find.")
    if method == "pca":
        vectors = principal_components(rows, rank)[0]
    elif method == "logistic":
        vectors = _logistic(rows, classes, rank)
    else:
        vectors = _means(
            rows, classes, activations[:, 0] - activations[:, 1] if isinstance(prompts, Pairs) else rows[:0]
        )
    if method.startswith("das"):
        assert isinstance(prompts, Pairs)
        contrast = Contrast(model, prompts, at, "denoise", "logit_diff" if prompts.metric == "logprob_diff" else None)
        drawn = np.random.default_rng(recording.current().seed).standard_normal((rank, rows.shape[1]))
        start = orthonormal(np.vstack([vectors[:rank], drawn]))[:rank]
        vectors = contrast.experiment.align(contrast.parts[0][1], inside, at, start, method == "das_lower")
    if len(vectors := orthonormal(vectors)[:rank]) < rank:
        raise MechtestError(
            f"On these prompts, method={method!r} gives {len(vectors)} directions in {inside}, not {rank}. "
            "Lower the rank, or use more prompts or another method."
        )
    toward = rows[classes == classes.max()].mean(axis=0) - rows[classes == classes.min()].mean(axis=0)
    direction = Direction.spanning(inside, vectors * np.where(vectors @ toward < 0, -1, 1)[:, None])
    direction.scale = float((rows @ vectors[0]).std() if unlabelled else abs(toward @ vectors[0]))
    direction.chosen = Selection("", inside.component, frozenset(), links(prompts))
    return recording.chosen("direction", str(direction), direction)


def carry_direction(direction: Direction | ArrayLike, source: Any, target: Any, site: str) -> Direction:
    """A direction of one model, as a direction in the `site` of another. Test it there with a patch.

    `source` and `target` are the two models' activations on the same prompts, as `similarity` takes them. A ridge
    regression of one on the other maps the vectors. The result remembers those prompts, and the direction's own.

        carried = carry_direction(direction, first.activations(fit, "L8.resid_pre"), activations, "L9.resid_pre")
        assert patch(second, confirm, carried) > 0.5
    """
    before, after, units = aligned(source, target)
    vectors = (
        direction.vectors if isinstance(direction, Direction) else np.atleast_2d(finite(direction, "The direction"))
    )
    if vectors.shape[1:] != before.shape[1:]:
        raise MechtestError(f"The direction has shape {vectors.shape}, but the source's width is {before.shape[1]}.")
    carried = Direction.spanning(site, vectors @ np.atleast_2d(linear_map(before, after).coef_).T)
    carried.scale *= direction.scale / float(np.linalg.norm(vectors[0])) if isinstance(direction, Direction) else 1
    earlier = direction.chosen.prompts if isinstance(direction, Direction) and direction.chosen else frozenset()
    carried.chosen = Selection("", carried.component, frozenset(), earlier | hashed_links(units.links))
    return recording.chosen("direction", str(carried), carried)


def _leading(rows: Array) -> Array:
    """The rows' singular vectors, strongest first."""
    sizes, vectors = np.linalg.svd(rows, full_matrices=False)[1:] if len(rows) else (np.zeros(1), rows)
    return vectors[sizes > 1e-6 * sizes[0]] if len(rows) else rows


def _means(rows: Array, classes: Array, differences: Array) -> Array:
    centres = np.array([rows[classes == label].mean(axis=0) for label in np.unique(classes)])
    between = _leading(centres - centres.mean(axis=0))
    return np.vstack([between, _leading(differences - differences @ between.T @ between)])


def _logistic(rows: Array, classes: Array, rank: int) -> Array:
    # One scale for every coordinate, so that the weights stay a direction in the site's own space.
    rest = (rows - rows.mean(axis=0)) / np.sqrt(rows.var(axis=0).sum())
    vectors = rows[:0]
    for _ in range(rank):
        weights = _leading(LogisticRegression(max_iter=1000).fit(rest, classes).coef_)
        vectors = orthonormal(np.vstack([vectors, weights[:1]]))
        rest = rest - rest @ vectors.T @ vectors
    return vectors
