"""What a terminal says under the matrix. Each list holds lines of one kind, so that a long one can be cut short."""

from collections import Counter
from collections.abc import Iterator

from mechtest.core import Verdict
from mechtest.report import standing
from mechtest.report.layout import Matrix
from mechtest.report.papers import KINDS, answers
from mechtest.report.words import PARTIAL, counted, measured, robustness
from mechtest.results.cells import Results
from mechtest.results.universality import REPRODUCTIONS

MOST_PAPERS = 4


def remarks(results: Results, matrix: Matrix, *, whole: bool, verbose: bool) -> Iterator[list[str]]:
    """`whole` says that the matrix was shown, and not only its outcomes."""
    yield list(filter(None, [standing.stages(results.cells)]))
    yield from _wrong_versions(results, matrix, whole)
    yield from _standings(matrix, whole)
    small = [cell for cell in results.cells if standing.too_few(cell)]
    yield [f"{cell.title}: {standing.sizing(cell)}" for cell in small if whole and not (verbose or cell.planted)]
    yield [f"Unavailable: {model}: {reason}" for model, reason in matrix.unavailable.items()]
    if errors := [cell for cell in results.cells if cell.verdict is Verdict.ERROR and not whole]:
        yield [f"Errors: {len(errors)}. The first is {errors[0].title}."]
    if whole:
        absences = sorted({(model, reason) for cell in results.cells for model, reason in cell.missing.items()})
        yield [
            f"Missing from claims across models: {model}" + ("" if model in matrix.unavailable else f": {reason}")
            for model, reason in absences
        ]
        yield [f"Counterexample to {it.title}: {it.counterexample}" for it in results.cells if it.counterexample]
        yield [f"Alternatives of {cell.title}: {robustness(cell)}" for cell in results.cells if cell.alternatives]
        yield [f"Not run: {claim.statement}. Add {claim.not_run}" for claim in matrix.not_run]
        yield [f"{claim.statement}. {matrix.lacking(claim)}" for claim in matrix.claims if claim.needs]
    notes = Counter(cell.claim for cell in results.cells for _ in cell.notes)
    if whole and notes and not verbose:
        yield [f"{counted(notes.total(), 'note')} on {counted(len(notes), 'claim')}, which -v shows."]
    yield from changes(results)


def changes(results: Results) -> Iterator[list[str]]:
    new = [change for change in results.changes if change.kind == "new"]
    yield (others := [str(change) for change in results.changes if change.kind not in ("new", "amended")])
    yield [f"{change} Undo that, or run --mech-register." for change in results.changes if change.kind == "amended"]
    if new:
        more = f" and {len(new) - 1} more" if new[1:] else ""
        yield [f"new: {new[0].cell}{more}. Record new findings with --mech-update."]
    yield ["If the changes are right, record them with --mech-update."] * bool(others)
    yield [PARTIAL] * results.partial


def _wrong_versions(results: Results, matrix: Matrix, whole: bool) -> Iterator[list[str]]:
    if whole:
        yield [f"* {cell.title} {standing.flags([cell])}" for cell in results.cells if cell.flags]
    elif flagged := [claim for claim in results.claims if matrix.flags(claim)]:
        yield [f"* also holds in a wrong version: {len(flagged)} of the claims; -v says in which."]
    if tally := standing.tally(cell for cell in results.cells if whole or not cell.planted):
        ran = any(cell.controls for cell in results.cells)
        yield [f"Wrong versions: {tally}." + ("" if ran else " Run them with --mech-controls.")]
    statements = {claim.id: claim.statement for claim in results.claims}
    for cell in results.cells if whole else ():
        for key in (key for key, verdict in cell.controls.items() if verdict is Verdict.REFUTED and cell.headline):
            if wrong := [run.evidence[0] for run in cell.wrong_versions.get(key, ()) if run.evidence]:
                values = (measured(judged, interval=False) for judged in (wrong[0], cell.evidence[0]))
                said = f'"{statements[cell.claim]}" is refuted {standing.way(key)}'
                yield ["  For one, {}: {} on {model}, against {}.".format(said, *values, model=matrix.name(cell))]
                return


def _standings(matrix: Matrix, whole: bool) -> Iterator[list[str]]:
    """More papers than a screen has room for are only counted."""
    papers = answers(matrix)
    judged = [paper for paper in papers if paper.headlines]
    if len(judged) > MOST_PAPERS and not whole:
        kinds = Counter(paper.kind for paper in papers if paper.headlines or paper.is_published)
        yield [f"Papers, by their headlines: {', '.join(f'{kinds[kind]} {kind}' for kind in KINDS if kinds[kind])}."]
        return
    if counts := Counter(claim.reproduction for claim in matrix.claims if claim.scope):
        tally = ", ".join(f"{counts[key]} {words}" for key, words in REPRODUCTIONS.items() if counts[key])
        yield [f"On the papers' own models: {tally}."]
    yield [f"{paper.title}, by {counted(len(paper.headlines), 'headline')}: {paper.standing}." for paper in judged]
