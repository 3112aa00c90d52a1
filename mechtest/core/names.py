"""What an estimate is an estimate of."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any


class Name(str):
    """Text that is made from these fields, as in "restored effect of L9H9 at the last token, with L0H0 set to 0".

    quantity    what was measured, with no site in it: "restored effect"
    sites       the address of each site that was measured or edited
    subject     the quantity with its sites: "restored effect of L9H9"
    conditions  where and by which metric: " at the last token"
    edits       what was done to the model: "L0H0 set to 0"
    """

    quantity: str
    sites: tuple[str, ...]
    subject: str
    conditions: str
    edits: str

    def __new__(
        cls, quantity: str = "", sites: Iterable[str] = (), subject: str = "", conditions: str = "", edits: str = ""
    ) -> Name:
        name = super().__new__(cls, f"{subject or quantity}{conditions}{edits and ', with '}{edits}")
        name.quantity, name.subject, name.conditions, name.edits = quantity, subject or quantity, conditions, edits
        name.sites = tuple(dict.fromkeys(map(str, sites)))
        return name

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.quantity, self.sites, self.subject, self.conditions, self.edits

    @classmethod
    def of(cls, given: str, sites: str | Iterable[str] = ()) -> Name:
        """From a user's own words, and the sites that they are about."""
        name, listed = (
            given if isinstance(given, Name) else cls(str(given)),
            [sites] if isinstance(sites, str) else list(sites),
        )
        return name.measuring(name.quantity, listed, f"{name.subject} of {abridged(listed)}") if listed else name

    def measuring(self, quantity: str, sites: Iterable[str] = (), subject: str = "") -> Name:
        """A quantity under these conditions and edits."""
        return Name(quantity, (*sites, *self.sites), subject, self.conditions, self.edits)

    def under(self, conditions: str) -> Name:
        return Name(self.quantity, self.sites, self.subject, conditions + self.conditions, self.edits)

    def edited(self, edits: str, sites: Iterable[str]) -> Name:
        return Name(sites=(*self.sites, *sites), edits="; ".join(filter(None, (self.edits, edits))))

    def joined(self, word: str, other: Name, sides: tuple[str, str] = ("", "")) -> Name:
        """This one "less" or "over" another. What both were measured under is said once.

        If their names are the same, each is named by its one of `sides`.
        """
        if self == other and all(sides):
            subject = f"{self.subject} {sides[0]} {word} that {sides[1]}"
            return self.measuring(f"{self.quantity} {word} {self.quantity}", (), subject)
        if word == "less" and self.edits and not other.edits and self.subject + self.conditions == other:
            return self.measuring(f"change in {self.quantity}", (), f"change in {self.subject}")
        first = self.subject if (self.conditions, self.edits) == (other.conditions, other.edits) else self
        return other.measuring(
            f"{self.quantity} {word} {other.quantity}", self.sites, f"{first} {word} {other.subject}"
        )


def abridged(sites: Sequence[str]) -> str:
    return ", ".join(sites) if len(sites) <= 6 else f"{', '.join(sites[:4])} and {len(sites) - 4} more"
