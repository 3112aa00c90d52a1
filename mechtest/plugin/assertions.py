"""In a claim, evidence is true or false only as what an `assert` asserts, and a bare number never decides."""

import ast
from dataclasses import dataclass, field
from types import FrameType

from mechtest.core import Estimate, Evidence, MechtestError, Verdict, recording
from mechtest.core.looks import Basis
from mechtest.core.witness import Witness
from mechtest.plugin import rewording, syntax

BARE = ("value", "low", "high", "verdict", "p_value", "size")


@dataclass
class Assertions(Witness):
    alpha: float = 0.05
    #: A shared fixture may serve other tests too, so its faults are only recorded, for the claims that use it.
    shared: bool = False
    #: In `for_all` the examples are no sample, so their bare numbers are what is asserted.
    searching: bool = False
    compared: list[Evidence] = field(default_factory=list)
    #: What was asserted: as it was judged after what the claim had read, and by which statement.
    asserted: dict[Evidence, tuple[Evidence, syntax.Place]] = field(default_factory=dict)

    def made(self, evidence: Evidence) -> None:
        self.compared.append(evidence)

    def tries(self, estimate: Estimate) -> int:
        return 1 if self.searching else recording.current().looks.tries(estimate)

    def asked(self, evidence: Evidence, caller: FrameType) -> bool:
        if str(caller.f_globals.get("__name__")).startswith("_pytest."):  # It asks again to explain a failure.
            return evidence.verdict is Verdict.SUPPORTED
        place = syntax.place_of(syntax.beyond_the_standard_library(caller))
        parts = dict(syntax.asserted_parts(place.statement.test)) if isinstance(place.statement, ast.Assert) else {}
        # pytest's own rewriting gives the position of the whole statement to what it asks.
        node = place.expressions[-1] if place.expressions else None
        while node and syntax.is_not(node):
            node = node.operand
        called = "CALL" in place.instruction and syntax.callee(node) != "all"
        if not parts or None in parts.values() or called or (node and node not in parts):
            self.refuse(rewording.asks_for_truth(place))
            return evidence.truth()
        hoped = ~evidence if parts.get(node) else evidence
        judged = hoped.after_looking(self.tries)
        for comparison in judged.shown():
            if fault := recording.current().fault(Basis.of(comparison.estimate.n, comparison.estimate.links)):
                self.refuse(fault)
        self.asserted[hoped] = judged, place
        return judged.truth() != bool(parts.get(node))

    def read(self, estimate: Estimate, what: str, caller: FrameType) -> None:
        if self.searching or not is_users(caller := syntax.beyond_the_standard_library(caller)) or estimate.is_exact:
            return
        record, place = recording.current(), syntax.place_of(caller)
        record.looks.add(estimate, by_unit=what == "samples")
        if what in (*BARE, "samples", "to_frame") and not (self.shared and what == "samples"):
            record.bare_number = record.bare_number or place.line
        tested = isinstance(place.statement, ast.Assert) and place.statement.msg not in place.expressions
        if what in BARE and tested and not any(isinstance(expression, ast.Lambda) for expression in place.expressions):
            self.refuse(rewording.reads_a_number(place, what))

    def refuse(self, text: str) -> None:
        """It is recorded too, so that catching it changes nothing."""
        recording.refuse(text)
        if not self.shared:
            raise MechtestError(text)

    def caught(self, *, but_the_last: bool = False) -> str | None:
        for judged, place in list(self.asserted.values())[: -1 if but_the_last else None]:
            if judged.verdict is not Verdict.SUPPORTED:
                return f"`{place.line}` failed, and the failure was caught. Let it fail, or assert its opposite."
        return None

    def unasserted(self) -> str | None:
        used = {leaf for evidence in self.asserted for leaf in comparisons(evidence)}
        left = (evidence for evidence in self.compared if not used.issuperset(comparisons(evidence)))
        return next(
            (f"This comparison was never asserted: {evidence!r}. {rewording.INSTEAD}" for evidence in left), None
        )


def is_users(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return module.startswith("mechtest.hypotheses") or not module.startswith(("mechtest.", "_pytest.", "hypothesis."))


def comparisons(evidence: Evidence) -> list[Evidence]:
    return [leaf for origin in evidence.origins for leaf in comparisons(origin)] or [evidence]


active: list[Assertions] = []
