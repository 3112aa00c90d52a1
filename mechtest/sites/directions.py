"""A direction, or a few, inside a site."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import safetensors.numpy
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mechtest.core import MechtestError, recording
from mechtest.core.recording import Selection
from mechtest.sites.addresses import Shape, Site, Subspace, parse
from mechtest.stats import Array, finite


class Direction(Subspace):
    """The span of some `vectors` inside a `site`, as a site of its own that any method takes.

    `vectors` is [width] or [rank, width], of any length and at any angle. A patch moves only the projection onto the
    span: x + P(source - x). Its activations are coordinates in an orthonormal basis that starts along the first vector.
    In a claim, it counts as fitted on every prompt whose activations have been read so far.

        assert patch(model, pairs, Direction("L8.resid_pre", vector)) > 0.5
    """

    vectors: Array
    #: The length of a step of strength 1 along the first vector.
    scale: float
    _basis: Tensor

    def __new__(cls, site: str, vectors: ArrayLike | Tensor, _kind: str = "") -> Direction:
        inside = parse(site)
        if isinstance(inside, Subspace) or inside.component == "pattern":
            raise MechtestError(
                f"A direction lies in a head, in a layer's neurons (L3.post) or in a stream; got {inside}."
            )
        rows = np.atleast_2d(finite(vectors, f"The direction in {inside}")).copy()
        if rows.ndim != 2 or not rows.any():
            raise MechtestError(
                f"A direction takes [width] or [rank, width], not all 0; got shape {rows.shape} in {inside}."
            )
        basis = orthonormal(rows)
        name = f"{f'a {_kind}direction' if len(basis) == 1 else f'{len(basis)} {_kind}directions'} in {inside}"
        direction = cls.inside(inside, name, len(basis), recording.digest(basis))
        direction.vectors, direction._basis = rows, torch.tensor(basis, dtype=torch.float32)
        direction.scale = float(np.linalg.norm(rows[rows.any(axis=1)][0]))
        rows.flags.writeable = False
        direction.chosen = Selection("", direction.component, frozenset(), recording.current().activations)
        return direction

    def __init__(self, site: str, vectors: ArrayLike | Tensor) -> None:
        vars(self).update(vars(recording.chosen("direction", str(self), self)))

    @classmethod
    def spanning(cls, site: str, vectors: ArrayLike) -> Direction:
        """One that is no choice of a claim's, and so is never exchanged for a baseline's."""
        return cls.__new__(cls, site, vectors)

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.site, self.vectors, "random " * (" random " in self)

    @property
    def address(self) -> str:
        return self.site.address

    def random(self, seed: int = 0) -> Direction:
        """A random direction with this one's site, rank and `scale`, as a control."""
        rng = np.random.default_rng([recording.current().seed, seed])
        vectors = orthonormal(rng.standard_normal((self.rank, self.vectors.shape[1])))
        other = Direction.__new__(Direction, self.site, vectors, "random ")
        other.scale, other.chosen = self.scale, None
        return other

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file. It keeps hashes of the prompts that the direction was fitted on."""
        fitted = json.dumps(sorted(self.chosen.prompts) if self.chosen else [])
        try:
            metadata = {"site": str(self.site), "fitted_on": fitted, "scale": str(self.scale)}
            safetensors.numpy.save_file({"vectors": self.vectors.copy()}, path, metadata)
        except (OSError, safetensors.SafetensorError) as error:
            raise MechtestError(
                f"Cannot write {path}: {error}. Choose a folder that exists and can be written."
            ) from None

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Direction:
        try:
            with safetensors.safe_open(recording.reads(Path(path)), "numpy") as file:
                metadata, vectors = file.metadata(), file.get_tensor("vectors")
            direction, fitted = cls.spanning(metadata["site"], vectors), frozenset(json.loads(metadata["fitted_on"]))
            direction.scale = float(metadata.get("scale", direction.scale))
        except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise MechtestError(
                f"Cannot read a direction from {path} ({error!r}). Expected a file from `save`."
            ) from None
        direction.chosen = Selection("", direction.component, frozenset(), fitted)
        recording.depends_on("directions", direction.fingerprint)
        recording.current().activations |= fitted
        return direction

    def __mul__(self, _: object) -> NoReturn:
        raise MechtestError(f"{self} is a site. Add it with `add_direction`, or take `direction.vectors[0]`.")

    __rmul__ = __mul__

    def check(self, shape: Shape) -> None:
        if (width := shape.width_of(self.site)) != self.vectors.shape[1]:
            raise MechtestError(
                f"The direction has {self.vectors.shape[1]} entries, but {self.site} of {shape.model} has {width}."
            )

    def joined(self, others: Sequence[Subspace]) -> Subspace:
        parts = [part for part in (self, *others) if isinstance(part, Direction)]
        joined = self.spanning(self.site, np.vstack([part.vectors for part in parts]))
        fitted_on = frozenset[str]().union(*(part.chosen.prompts for part in parts if part.chosen))
        joined.chosen = Selection("", self.component, frozenset(), fitted_on)
        return joined

    def coordinates(self, activation: Tensor) -> Tensor:
        return activation.float() @ self._basis.to(activation.device).T

    def displacement(self, activation: Tensor, change: Tensor) -> Tensor:
        return change.float() @ self._basis.to(change.device)

    @classmethod
    def learning(cls, site: Site, basis: Tensor) -> Direction:
        """With an orthonormal basis that carries a gradient."""
        direction = cls.inside(site, f"a direction in {site}", len(basis), "")
        direction._basis = basis
        return direction


def orthonormal(rows: Array) -> Array:
    """Gram and Schmidt's basis of the rows' span. A row that adds nothing to it is left out."""
    basis = np.zeros((0, rows.shape[1]))
    for row in rows[rows.any(axis=1)]:
        rest = row / np.abs(row).max()
        for _ in range(2):
            rest = rest - rest @ basis.T @ basis
        if np.linalg.norm(rest) > 1e-6:
            basis = np.vstack([basis, rest / np.linalg.norm(rest)])
    return basis
