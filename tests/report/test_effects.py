"""The page's answers, effects, comparisons and panels, in Chromium."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from mechtest.report import page as page_module
from mechtest.report.layout import anchor
from mechtest.report.page import page
from mechtest.results.storage import read_results
from pages import effects, example, listed

ROOT = Path(__file__).parents[2]
OWN = f"#{anchor(next(cell for cell in effects().cells if cell.in_scope))}"


def texts(tab, selector):
    return [" ".join(each.split()) for each in tab.locator(selector).all_inner_texts()]


def in_view(tab, locator):
    box, screen = locator.bounding_box(), tab.viewport_size
    return all(0 <= box[start] <= screen[size] - box[size] for start, size in (("x", "width"), ("y", "height")))


def test_an_author_sees_both_figures_their_ratio_whose_bar_it_is_and_what_was_changed(visit):
    tab = visit(effects())
    paper = tab.locator(".papers tbody tr").first
    assert texts(paper, "td") == [
        "reproduced (part of its figure is shown, with no upper bound; exploratory)",
        "an effect of 3",
        "3.40 [3.38, 3.42] on gpt2 effect of L8H4 ✓ supported exploratory control failed as it should: untrained"
        " The test's limits",
        "1.13 [1.13, 1.14] That is 3.4 over 3. The bar is ours: over 50% of the paper's effect.",
        "3 refuted, on 3 other models 0 of 3 from confirmation runs.",
    ]
    paper.get_by_text("amended after a result").click()
    assert "It was restated." in paper.inner_text()
    assert "FAIL" not in paper.inner_text()
    assert texts(tab, "#row-claim-effect .result")[0].startswith("FAIL (not universal) ✎ amended ran on 4 models")


def test_a_claim_leads_with_a_forest_plot_that_says_how_each_model_misses(visit):
    tab = visit(effects(), "#claim-effect")
    forest = tab.locator("#claim-effect .forest")
    assert in_view(tab, forest)
    assert texts(forest, ".miss") == ["absent", "reversed", "", "smaller, 2% short of the threshold"]
    own, pooled = forest.locator("tr.own"), forest.locator("tr.pooled")
    assert "the paper's own" in own.inner_text()
    assert "0.25 [0.20, 0.30]" in own.inner_text()
    assert texts(pooled, "th") == ["Pooled 3 families"]
    assert texts(pooled, "td")[1].startswith("0.15 [")

    def middle(selector):
        box = own.locator(selector).bounding_box()
        return box["x"] + box["width"] / 2

    twin, cut, published, ours = map(middle, (".twin circle", ".cut", ".published", "svg > circle"))
    assert [(each - twin) / (ours - twin) for each in (cut, published)] == pytest.approx(
        [1.25 / 3.15, 2.75 / 3.15], abs=0.02
    )
    assert tab.locator(".sizes circle title").all_text_contents() == [
        "gpt2, 100M: 3.40 [3.38, 3.42]", "gpt2-xl, 2B: 1.47 [1.45, 1.49]"
    ]  # fmt: skip


def test_a_row_holds_one_named_quantity_in_plain_numbers(visit):
    tab = visit(effects(), java_script_enabled=False)
    assert texts(tab, "#row-claim-massive th small") == ["kind=second-row; ratio, claimed > 100"]
    ant, bee, gpt2 = texts(tab, "#row-claim-massive [data-verdict]")
    assert all("980 [970, 995]" in each for each in (ant, gpt2))
    assert bee.endswith("refuted exploratory by entry: 50.00, claimed > 100")
    assert "effect of its own sites" in tab.locator("#row-claim-effect th").inner_text()


def test_models_are_compared(visit):
    tab = visit(effects())
    assert texts(tab, ".splits td") == [
        "A head has an effect ✎ amended", "✓ gpt2", "✗ ant ✗ bee ✗ gpt2-xl",
        "Entries are massive (kind=second-row)", "✓ ant ✓ gpt2", "✗ bee",
    ]  # fmt: skip
    assert texts(tab, ".alike tbody tr:first-child :is(th, td)") == ["ant", *"1100", "", "1 of 2", "1 of 2", "0 of 1"]
    tab.get_by_title("ant and bee").click()
    tab.wait_for_url("**disagree*")
    assert listed(tab) == ["massive"]


@pytest.mark.parametrize("folded", [False, True])
def test_a_link_to_a_cell_shows_all_that_an_author_needs(visit, monkeypatch, folded):
    monkeypatch.setattr(page_module, "FOLDED_CELLS", 0 if folded else 99)
    tab = visit(effects(), OWN)
    panel = tab.locator(OWN)
    for part in (
        "3.40 [3.38, 3.42]",
        "claimed > 1.5",
        "The bar is ours: over 50%",
        "1.13 [1.13, 1.14]",
        "The prompts are ours",
        "It was restated",
    ):
        assert in_view(tab, panel.get_by_text(part))
    for summary in ("The claim, with its helpers", "1 in all"):
        panel.locator("summary", has_text=summary).click()
    for part in ("def test_effect", "def few", "When Mary met", "git checkout abc1234", "pytest -k effect"):
        assert part in panel.inner_text()
    assert panel.locator("[data-picture]").count() == 3
    assert tab.locator("a[href$='abc1234/pairs.csv']").count() == 1


def test_without_scripts_the_panel_links_to_the_code_and_the_prompts(visit):
    tab = visit(effects(), OWN, java_script_enabled=False)
    tab.locator(f"{OWN} .its-code a").click()
    assert "def few" in tab.locator(":target").inner_text()
    tab.locator(f"{OWN} .its-prompts").click()
    assert "When Mary met" in tab.locator(":target").inner_text()


def test_a_button_copies_the_link(visit):
    tab = visit(effects(), "?q=effect#claim-effect", permissions=["clipboard-read", "clipboard-write"])
    tab.locator(f"{OWN} .copy-link").click()
    assert tab.evaluate("navigator.clipboard.readText()") == tab.url.partition("?")[0] + OWN


def test_a_node_lights_its_edges_and_lists_them_all_beside_the_pointer(visit):
    tab = visit(effects(), OWN)
    (figure := tab.locator("[data-picture]").first).scroll_into_view_if_needed()
    spots = figure.evaluate("svg => JSON.parse(svg.dataset.picture).spots")
    box, (x, y, _) = figure.bounding_box(), next(each for each in spots if each[2] == "L9H9")
    tab.mouse.move(x := box["x"] + x * box["width"], y := box["y"] + y * box["height"])
    assert tab.locator(".lit line").count() == 8
    inputs, outputs = (texts(each, "li") for each in tab.locator(".readout ol").all())
    assert (len(inputs), inputs[:2], inputs[-1], outputs) == (
        7,
        ["L6H0 (q) 0.7", "L5H0 (v) -0.6"],
        "L0H0 (q) 0.1",
        ["logits 0.9"],
    )
    readout = tab.locator(".readout")
    assert in_view(tab, readout)
    near = readout.bounding_box()
    assert min(abs(near["x"] - x), abs(near["x"] + near["width"] - x)) + abs(near["y"] - y) < 60


def test_figures_say_what_they_are(visit):
    tab = visit(effects(), OWN)
    assert "those that the verdict tests" in tab.locator(".figures figcaption").nth(1).inner_text()
    tab.locator("[data-picture]").last.focus()
    first = tab.locator(".readout").inner_text()
    tab.keyboard.press("ArrowRight")
    assert (first, tab.locator(".readout").inner_text()) == (
        "layer 0, position 0, the token “8”: 1", "layer 0, position 1, the token “8”: 2"
    )  # fmt: skip


def test_claims_with_no_control_and_a_models_own_verdicts_can_be_filtered_for(visit):
    assert listed(visit(ending="?control=none")) == ["copying", "alone", "unsure", "remote"]
    assert listed(visit(ending="?model=ant&outcome=fail")) == ["copying"]
    assert listed(visit(ending="?model=ant&verdict=refuted")) == []
    assert listed(visit(ending="?model=bee&verdict=refuted")) == ["copying"]


@pytest.mark.parametrize("folded", [False, True])
def test_a_search_finds_whatever_the_page_shows(visit, monkeypatch, folded):
    monkeypatch.setattr(page_module, "FOLDED_CELLS", 0 if folded else 99)
    tab = visit(effects())
    found = {"Wang": ["effect"], "2022": ["effect"], "L8H7": ["effect"], "GPT-2": ["effect", "massive"], "colspan": []}
    for words, claims in (found | {"second-row": ["massive"], "bee restated": ["effect"]}).items():
        tab.fill("[name=q]", words)
        assert listed(tab) == claims


def test_the_address_is_always_the_view(visit):
    tab = visit()
    tab.locator("#row-claim-sinks th a").click()
    tab.locator("#claim-sinks").get_by_text("Back to its row").click()
    tab.select_option("[name=outcome]", "fail")
    assert tab.evaluate("location.search + location.hash") == "?outcome=fail"
    tab.reload()
    assert listed(tab) == ["copying"]
    tab.select_option("[name=outcome]", "pass")
    tab.evaluate("history.back()")
    tab.locator("#row-claim-copying").wait_for()
    assert (listed(tab), tab.evaluate("location.search")) == (["copying"], "?outcome=fail")


@pytest.mark.parametrize("width", [390, 1280])
def test_a_number_is_never_without_its_model_and_focus_is_never_hidden(visit, width):
    tab = visit(read_results(ROOT / "reports"), width=width, ending="?q=anisotropy#matrix")
    links = tab.locator("#row-claim-test_anisotropy td[data-verdict] a").all()
    for link in (links[-1], links[0]):
        link.focus()
        assert link.locator("small").first.inner_text() in " ".join(texts(tab, ".matrix thead"))
        assert link.evaluate(
            "a => (b => a.contains(document.elementFromPoint(b.x + b.width / 2, b.y + 5)))(a.getBoundingClientRect())"
        )
    links[0].click()
    (forest := tab.locator("#claim-test_anisotropy .scroll").first).evaluate(
        "box => { box.scrollLeft = 999; box.scrollIntoView() }"
    )
    assert in_view(tab, forest.locator("th a").first)


def test_a_filtered_view_says_so_on_paper(visit):
    tab = visit(ending="?outcome=fail")
    tab.emulate_media(media="print")
    assert texts(tab, ".filtered") == ["This view is filtered, by outcome: FAIL. Its table has 1 of 5 claims."]
    assert not visit(example()).locator(".filtered").is_visible()


def test_the_founding_papers_caveats_are_on_the_page_and_it_is_small():
    built = page(results := read_results(ROOT / "reports"))
    caveats = {claim.id: claim.caveat for claim in results.claims}
    for name, words in (
        ("test_pagerank_rises_with_size", "A larger model is mostly deeper"),
        ("test_pagerank_is_higher_when_correct", "also differ in length and in kind of question"),
        ("test_comparison_is_localized", "We fitted the cuts"),
    ):
        assert words in caveats[name]
        assert words in built
    assert len(built.encode()) < 15e6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("claim", "model", "stage"),
    [
        ("test_a_few_frequencies_do_the_addition", "modular-addition-1", "confirmed"),
        ("test_heads_write_a_separable_signal", "planted-writer", "exploratory"),
        ("test_greater_than_heads", "openai-community/gpt2", "exploratory"),
    ],
)
def test_a_cells_commit_and_command_give_its_recorded_numbers(visit, tmp_path, monkeypatch, claim, model, stage):
    results = read_results(ROOT / "reports")
    cell = next(cell for cell in results.cells if (cell.claim, cell.model, cell.stage) == (claim, model, stage))
    if subprocess.run(["git", "cat-file", "-e", cell.commit], cwd=ROOT).returncode:
        pytest.skip("needs the repository's history")
    tab = visit(results, f"#{anchor(cell)}")
    checkout, command = (shlex.split(tab.locator(f":target .{name}").inner_text()) for name in ("checkout", "command"))
    subprocess.run(["git", "clone", "-q", ROOT, clone := tmp_path / "clone"], check=True)
    subprocess.run(checkout, cwd=clone, check=True, capture_output=True)
    # In place of installing that commit's package.
    for folder in ("fixtures", "hypotheses"):
        (clone / "mechtest" / folder).symlink_to(clone / folder)
    monkeypatch.setenv("PYTHONPATH", str(clone))
    subprocess.run([sys.executable, "-m", *command, "--mech-report=out"], cwd=clone)
    (again,) = read_results(clone / "out").cells
    assert (again.key, again.verdict) == (cell.key, cell.verdict)
    numbers = [[x for it in each.evidence for x in (it.value, it.low, it.high, it.n)] for each in (again, cell)]
    assert numbers[0] == pytest.approx(numbers[1], abs=1e-3)
