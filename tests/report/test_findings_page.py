"""What the committed report's page says, and how it behaves at its real size, in Chromium."""

import re
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import pytest

from mechtest import Verdict
from mechtest.report.layout import anchor
from mechtest.report.page import page
from mechtest.results.cells import Baseline, Difference
from mechtest.results.storage import read_results
from mechtest.results.universality import standing_cells
from pages import effects, listed, pages_in

RESULTS = read_results(Path(__file__).parents[2] / "reports")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    (path := tmp_path_factory.mktemp("page") / "index.html").write_text(page(RESULTS))
    return path


def cell_with(title):
    return next(it for it in RESULTS.cells if any(title in RESULTS.attachments[key]["title"] for key in it.attachments))


def test_it_leads_with_findings_that_are_made_from_the_cells_and_with_each_ratio(visit, built):
    tab = visit(path=built, width=1400)
    by_paper = {}
    for claim in (claim for claim in RESULTS.claims if claim.headline):
        by_paper.setdefault(claim.paper.title, set()).add(claim.reproduction)
    reproduced = sum(standings == {"reproduced"} for standings in by_paper.values())
    assert tab.locator(".found li b").first.inner_text() == f"{reproduced} of 40 papers are reproduced:"
    assert max(tab.locator(part).bounding_box()["y"] for part in (".found", ".ratios")) < 250
    row = tab.locator(".ratios tr", has_text="Wang 2022")
    (ours,) = next(
        it for it in standing_cells(RESULTS.cells) if f"#{anchor(it)}" == row.locator("a").get_attribute("href")
    ).evidence
    assert f"{ours.value / ours.published:.2f} [{ours.low / ours.published:.2f}, " in row.inner_text()

    refuted = effects()
    refuted.claims[0].reproduction = "not_reproduced"
    assert visit(refuted).locator(".found li b").first.inner_text() == "1 is not reproduced,"


def test_a_paper_that_is_not_reproduced_shows_its_tests_limits_and_all_its_own_models(visit, built):
    tab = visit(path=built)
    missed = [claim for claim in RESULTS.claims if claim.headline and claim.reproduction == "not_reproduced"]
    assert missed
    for claim in missed:
        row = tab.locator(f"#answer-{anchor(claim.paper.title)}").inner_text()
        own = Counter(it.verdict for it in standing_cells(RESULTS.cells) if it.claim == claim.id and it.in_scope)
        assert claim.caveat in row
        assert f"{own[Verdict.SUPPORTED]} supported, {own[Verdict.REFUTED]} refuted" in row
    labels = tab.locator(".ratios th").all_inner_texts()
    assert len(set(labels)) == len(labels)


def test_stage_and_wrong_versions_show_without_colour_also_in_print_and_amendments_go_with_verdicts(visit, built):
    tab = visit(path=built)
    tab.emulate_media(media="print")
    style = "e => (s => [s.borderStyle, s.backgroundImage != 'none'])(getComputedStyle(e))"
    kinds = (".confirmed:not(.flagged)", ".exploratory", ".flagged")
    looks = [tab.locator(f".ratios .badge{kind}").first.evaluate(style) for kind in kinds]
    assert looks == [["solid", False], ["dashed", False], ["solid", True]]
    tested = tab.locator(".matrix :is([data-verdict=supported], [data-verdict=refuted])")
    assert tested.count() == tested.locator(".badge .stage").count() > 200
    assert (
        tab.locator(
            ".matrix [data-verdict=supported]:not(.planted)", has_not_text=re.compile("control|also holds")
        ).count()
        == 0
    )
    amended = sum(bool(claim.amendments) for claim in RESULTS.claims)
    assert [tab.locator(f"{place} .amended").count() for place in (".matrix", ".claim > summary")] == [amended] * 2


def test_every_figure_is_drawn_and_a_graph_can_be_saved(visit, built):
    kinds = Counter(RESULTS.attachments[key]["kind"] for cell in RESULTS.cells for key in cell.attachments)
    assert built.read_text().count("data-picture='") >= kinds.total() - kinds["table"] > 700
    tab = visit(path=built, ending=f"#{anchor(cell_with('Attention graph'))}")
    for figure in (tab.locator(":target figure", has_text="Attention graph"), tab.locator(".sizes:visible")):
        with tab.expect_download() as saved:
            figure.get_by_role("button", name="Save").click()
        assert saved.value.suggested_filename.endswith(".svg")
        assert len(list(ElementTree.parse(saved.value.path()).iter("{http://www.w3.org/2000/svg}path"))) > 5


def test_a_refuted_cell_has_its_prompts_or_the_pinned_files_that_they_are_from(visit, built):
    tab = visit(path=built)
    tab.evaluate("document.querySelectorAll('.claim > noscript').forEach(unfold)")
    ids = [anchor(cell) for cell in RESULTS.cells if cell.verdict is Verdict.REFUTED]
    has = "id => !!document.getElementById(id).querySelector('.its-prompts, .data, dd a[href^=https]')"
    assert tab.evaluate(f"ids => ids.map({has})", ids) == [True] * len(ids)


def test_accuracy_by_kind_is_counted_from_the_answers(visit, built):
    cell = cell_with("Questions, replies")
    (table,) = (it for key in cell.attachments if (it := RESULTS.attachments[key])["kind"] == "table")
    grades = [grade for kind, *_, grade in table["rows"] if kind == "logic"]
    tab = visit(path=built, ending=f"#{anchor(cell)}")
    assert f"logic {grades.count('right')} of {len(grades)}" in tab.locator(":target .kinds").text_content()


def test_a_search_matches_only_what_is_then_shown(visit, built):
    tab = visit(path=built)
    for word, some in (("assert", False), ("mech_seed", False), ("second-hand", True), ("Wang", True)):
        tab.fill("[name=q]", word)
        rows = tab.locator("tbody[data-claim]:visible").all_inner_texts()
        assert bool(rows) == some, word
        assert word == "Wang" or all(word in row.lower() for row in rows)


def test_the_views_of_kinds_choices_and_mechanisms(visit, built):
    tab = visit(path=built, ending="#kinds")
    row = tab.locator(".crossings tr", has_text="sink their attention")
    assert "share of heads that are sinks" in row.locator("th").inner_text()
    verdict, causal, masked = row.locator("td").all_inner_texts()
    assert (verdict, "gpt2" in causal, "bert" in causal, masked.count("bert")) == ("no", True, False, 3)
    for name, part in (("choices", "under each setting"), ("mechanisms", "carry between positions")):
        tab.locator(f"nav a[href='#{name}']").click()
        assert tab.locator(f".view:has(#{name}) figure", has_text=part).first.is_visible()


def test_a_square_of_the_map_lists_as_many_claims_as_it_counts(visit, built):
    tab = visit(path=built, ending="#compare")
    for square in tab.locator(".square a").all()[::40]:
        count = int(square.inner_text().split()[0])
        square.click()
        assert len(listed(tab)) == count


def test_going_back_from_a_cell_keeps_the_place(visit, built):
    tab = visit(path=built, ending="#matrix")
    (link := tab.locator(".matrix [data-verdict] a").nth(300)).scroll_into_view_if_needed()
    before = link.bounding_box()
    link.click()
    assert tab.locator(":target").is_visible()
    tab.go_back()
    tab.wait_for_function("!document.querySelector('.cell :target')")
    assert link.bounding_box() == pytest.approx(before, abs=2)


def test_on_a_phone_a_forest_plot_fits_and_a_readout_goes_with_a_scroll(visit, built):
    tab = visit(path=built, ending=f"#{anchor(cell_with('Attention graph'))}", width=390, has_touch=True)
    parts = tab.locator(".forest:visible").first.locator("td:visible").all()
    assert max(box["x"] + box["width"] for box in (part.bounding_box() for part in parts)) <= 390
    assert tab.locator(".forest td svg:visible").first.bounding_box()["width"] > 300
    (figure := tab.locator(":target [data-picture]").first).scroll_into_view_if_needed()
    tab.wait_for_timeout(100)
    figure.tap()
    assert tab.locator(".readout").is_visible()
    tab.evaluate("scrollBy(0, 200)")
    tab.locator(".readout").wait_for(state="detached")


def test_printing_gives_the_summary_and_what_is_open(visit, built):
    shut, opened = (pages_in(visit(path=built, ending=end).pdf()) for end in ("", "#claim-test_cycles_are_circles"))
    assert shut < opened <= 16


def test_a_gate_leads_its_page(visit):
    results = effects()
    difference = Difference("effect", 3.4, 0.01, -3.39, -3.5, -3.3, 9, 0.34, "changed")
    cell = next(cell for cell in results.cells if cell.model == "ant")
    cell.baseline = Baseline("gpt2", "lost", [difference], sites=[("L8H4", 3.4, 0.0)], mechanism="moved")
    row = visit(results).locator(".gate tbody tr")
    assert row.bounding_box()["y"] < 300
    assert row.locator("td").all_inner_texts() == ["3.40", "0.01", "-3.39 [-3.50, -3.30]", "lost, moved"]
    assert "Weaker: L8H4 (3.40 to 0.00)" in row.inner_text()
