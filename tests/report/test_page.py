"""The page in a real browser."""

from pathlib import Path

import pytest

from hostile import HOSTILE, hostile_rivals
from mechtest.report.layout import anchor
from mechtest.results.storage import read_results
from mechtest.results.universality import conclude
from pages import GRID, example, listed

ROOT = Path(__file__).parents[2]


def test_the_page_says_what_a_reader_could_otherwise_mistake(visit):
    tab = visit(java_script_enabled=False)
    assert tab.locator(".tally b").all_inner_texts() == ["1 PASS", "1 HOLDS", "1 FAIL", "1 UNDECIDED", "1 UNTESTED"]
    assert "partial" in tab.locator(".notice").first.inner_text()
    expected = {
        "sinks": [
            "PASS †",
            "also holds without training",
            "control failed as it should",
            "control not run",
            "has a caveat",
        ],
        "copying": ["FLIPPED", "not universal", "ran on 2 models; holds in 1 of 2 families"],
        "alone": ["unavailable"],
        "unsure": ["error"],
        "remote": ["UNTESTED", "Not run on giant"],
    }
    for claim, parts in expected.items():
        assert [part for part in parts if part not in tab.locator(f"#row-claim-{claim}").inner_text()] == []
    assert tab.get_by_role("link", name="On Sinks").first.get_attribute("href") == "https://example.org/sinks"


def test_filters_sorting_and_comparison_live_in_the_address(visit):
    tab = visit()
    for name, value, claims in [
        ("outcome", "fail", ["copying"]),
        ("control", "supported", ["sinks"]),
        ("paper", anchor("On Sinks"), ["sinks"]),
    ]:
        tab.select_option(f"[name={name}]", value)
        assert listed(tab) == claims
        tab.select_option(f"[name={name}]", "")
    tab.fill("[name=q]", "UNSURE")
    assert listed(tab) == ["unsure"]
    tab.fill("[name=q]", "")
    for name, value in {"model": "ant", "beside": "cow", "sort": "outcome"}.items():
        tab.select_option(f"[name={name}]", value)
    tab.reload()
    assert listed(tab) == ["sinks", "alone", "copying", "unsure", "remote"]
    assert [each.split()[0] for each in tab.locator(".matrix thead th:visible").all_inner_texts()[2:]] == ["ant", "cow"]


@pytest.mark.parametrize("scripts", [True, False])
def test_a_link_survives_a_rebuild_and_lands_with_its_title_in_view(visit, scripts):
    link = visit().locator("#row-claim-unsure [data-verdict=inconclusive] a").get_attribute("href")
    for ending, title in ((link, "The unsure claim, on bee"), ("#claim-unsure", "The unsure claim")):
        tab = visit(example({"new": "ssss"} | GRID), f"?outcome=pass{ending}", 390, java_script_enabled=scripts)
        heading = tab.locator(f"{ending} :is(h3, h4)").first
        assert heading.inner_text() == title
        assert 0 <= heading.bounding_box()["y"] < 650


def test_a_figure_gives_its_values_to_the_pointer_and_the_keyboard_and_a_command_copies(visit):
    tab = visit(ending="#claim-sinks", permissions=["clipboard-read", "clipboard-write"])
    figure = tab.locator("figure svg")
    assert tab.locator("figcaption").inner_text().startswith("Discovery, on 9 pairs")
    figure.focus()
    tab.keyboard.press("ArrowUp")
    assert tab.locator(".readout").inner_text() == "layer 1, head 0: 3"
    box = figure.bounding_box()
    figure.hover(position={"x": 0.7 * box["width"], "y": 0.7 * box["height"]})
    assert tab.locator(".readout").inner_text() == "layer 0, head 1: 2"
    tab.locator(".copy:visible").first.click()
    assert tab.evaluate("navigator.clipboard.readText()") == "pytest sinks"


def test_users_text_stays_text(visit):
    tab = visit(hostile_rivals(), "?q=%3Cimg#claim-c", 390)
    for figure in (tab.locator("[data-picture]").first, tab.locator("[data-picture]").last):
        figure.focus()
        assert "<img src=x" in tab.locator(".readout").inner_text()
    for place in (".found", ".papers", ".alike", ".splits", ".forest", ".sizes", ".filtered", ".its-code", "dd .data"):
        assert "<img" in tab.locator(place).first.text_content()
    assert tab.locator("a[href^=javascript]").count() == 0
    assert HOSTILE[:40] in tab.locator(".caveat").first.inner_text()
    assert (tab.locator("img").count(), tab.locator("script").count()) == (0, 1)


@pytest.mark.parametrize("which", ["reports", "tests/samples/results-v1.json"])
def test_real_reports_fit_a_phone_and_paper_and_have_a_dark_mode(visit, which):
    tab = visit(conclude(read_results(ROOT / which)), width=390)
    tab.locator(".matrix td a").last.click()
    assert tab.locator(":target").is_visible()
    assert tab.evaluate("document.documentElement.scrollWidth") <= 390
    light = tab.evaluate(background := "getComputedStyle(document.body).backgroundColor")
    tab.emulate_media(color_scheme="dark")
    assert tab.evaluate(background) != light
    tab.set_viewport_size({"width": 720, "height": 700})
    tab.emulate_media(media="print")
    clipped = tab.locator(".matrix").evaluate("m => [m.scrollWidth - m.clientWidth, m.scrollHeight - m.clientHeight]")
    assert (max(clipped) <= 1, tab.evaluate(background)) == (True, light)


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr("mechtest.report.page.LARGE_CELLS", 100)
    return example(GRID | {f"more{index}": "ssrs" for index in range(45)})


def test_a_large_table_opens_with_its_first_rows_and_gives_the_rest_to_a_search_a_button_and_a_printer(visit, large):
    tab = visit(large)
    assert len(listed(tab)) == 38
    tab.fill("[name=q]", "claim")
    tab.emulate_media(media="print")
    assert len(listed(tab)) == 50
    tab.emulate_media(media="screen")
    tab.fill("[name=q]", "more44")
    assert (listed(tab), tab.locator(".more").is_visible()) == (["more44"], False)
    tab.fill("[name=q]", "")
    tab.get_by_role("button", name="Show all its rows").click()
    assert len(listed(tab)) == len(listed(visit(large, java_script_enabled=False))) == 50


@pytest.mark.parametrize("scripts", [True, False])
def test_links_into_a_large_page_land(visit, large, scripts):
    for ending in (f"#{anchor(large.cells[-2])}", "#claim-more44", "#row-claim-more44"):
        target = visit(large, ending, java_script_enabled=scripts).locator(ending)
        assert "The more44 claim" in target.inner_text()
        assert 0 <= target.bounding_box()["y"] < 700


def test_a_large_page_builds_a_claims_details_when_they_are_opened_and_users_text_stays_text(visit, large):
    large.claims[0].caveat = "</noscript><script>alert(1)</script><i>&amp;"
    tab = visit(large)
    assert tab.locator("section").count() == 0
    tab.locator("details[data-claim=claim-sinks] > summary").click()
    assert tab.locator(".caveat").first.inner_text() == f"Caveat. {large.claims[0].caveat}"
    assert tab.locator("section").count() == 1
