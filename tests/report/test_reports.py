import csv
import io
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from hostile import hostile
from mechtest import Verdict, graph_series, mann_whitney, mean, patch_sweep, separability, steer
from mechtest.cli import main
from mechtest.report import tables
from mechtest.report.catalogue import catalogue
from mechtest.report.marks import as_tested
from mechtest.report.page import page
from mechtest.report.series import by_step
from mechtest.report.terminal import render
from mechtest.report.words import miss
from mechtest.results.cells import Cell, Claim, Departure, Judged, Results
from mechtest.results.storage import read_results, write_results
from mechtest.results.universality import conclude
from pages import effects, example

ROOT = Path(__file__).parents[2]


def test_users_text_stays_text_in_the_terminal_markdown_csv_and_latex():
    terminal = render(hostile(), 400)
    assert "\x1b" not in terminal
    assert "[red]a|b[/red]" in terminal

    markdown = tables.markdown(hostile())
    assert r"&lt;img src=x onerror=alert(1)&gt; \[red\]a\|b\[/red\] \*c\* \$x\_1\$" in markdown
    assert {line.replace(r"\|", "").count("|") for line in markdown.splitlines() if line.startswith("|")} == {4}

    (row,) = csv.DictReader(io.StringIO(tables.comma_separated(hostile())))
    assert row["statement"].startswith("'=1+1")
    assert row["value"] == "1"

    assert r"\$x\_1\$ \textbackslash{}input\{y\} 100\% \&" in tables.latex(hostile())


def test_the_terminal_ends_in_one_screen_and_the_verbose_matrix_fits_80_columns():
    results = read_results(ROOT / "reports")
    screen = render(results, 80).splitlines()
    assert (len(screen) <= 24, max(map(len, screen)) <= 80) == (True, True)
    assert all(f" {name} " in "".join(screen) for name in ("PASS", "HOLDS", "FAIL", "UNDECIDED", "UNTESTED"))
    text = render(results, 80, verbose=True)
    table = text[: text.rindex("─")]
    assert max(map(len, table.splitlines())) <= 80
    assert "\x1b" not in text
    assert all(word in table for word in ("FAIL*", "supported*", "inconclusive", "4 of 4"))
    shown = re.findall(r" (gpt2|pythia|smollm2) +(supported|refuted|inconclusive)", table.partition("Claim across")[2])
    by_family = [cell for cell in results.cells if cell.models and cell.family in ("gpt2", "pythia", "smollm2")]
    assert sorted(shown) == sorted((cell.family, cell.verdict) for cell in by_family) != []


def test_every_export_has_the_outcome_and_each_assertion_with_its_interval():
    evidence = [
        Judged(1, 0.5, 1.5, 9, 0.01, "first", ">", [0], Verdict.SUPPORTED),
        Judged(0.9296, 0.9296, 0.9296, 1, 0, "second", ">", [0.93], Verdict.REFUTED),
    ]
    cells = [
        Cell("c", {}, "m", "f", Verdict.REFUTED, evidence),
        Cell("d", {}, "m + n", "f", Verdict.SUPPORTED, evidence[:1], models=["m", "n"]),
    ]
    results = conclude(
        Results(
            [Claim("c", "One", caveat="Mind this."), Claim("d", "Both"), Claim("e", "Far", models=["lab/big"])], cells
        )
    )
    markdown, latex = tables.markdown(results), tables.latex(results).replace("{[}", "[").replace("{]}", "]")
    for text in (markdown, latex):
        assert all(
            part in text for part in ("FAIL", "HOLDS", "UNTESTED", "1.00 [0.50, 1.50]", "0.9296 (exact)", "Mind this.")
        )
    assert "Both" not in markdown.partition("Claim across models")[0]
    rows = csv.DictReader(io.StringIO(tables.comma_separated(results)))
    assert [(row["outcome"], row["name"], row["needs"]) for row in rows] == [
        ("fail", "first", ""),
        ("fail", "second", ""),
        ("holds", "first", ""),
        ("untested", "", "lab/big"),
    ]


def test_checkpoints_are_drawn_against_their_step():
    cells = [
        Cell("c", {}, f"run/checkpoint-{step}", "f", Verdict.SUPPORTED, [Judged(step, 0, 99, 9)]) for step in (10, 2)
    ]
    (figure,) = by_step(cells)
    assert (figure["x"], figure["series"]) == ([2, 10], {"run": [[2, 0, 99], [10, 0, 99]]})
    assert "against the step, on run" in page(conclude(Results([Claim("c", "It forms")], cells)))


def test_the_catalogue_in_the_manual_is_that_of_the_report():
    assert (ROOT / "docs/catalogue.md").read_text() == catalogue(read_results(ROOT / "reports"))


def test_a_report_is_rebuilt_without_torch(tmp_path):
    write_results(tmp_path / "results.json", hostile())
    code = "import sys; from mechtest.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "report", tmp_path], check=True, capture_output=True)
    assert (tmp_path / "index.html").exists()


def test_each_rerun_command_selects_exactly_its_cell(project):
    project.write("""
        @claim('It holds', alternatives={'seed': [1]})
        @pytest.mark.parametrize('word', ["it's [odd]", 'it'])
        def test_it(model, word): assert near(1) > 0
        @pytest.fixture
        def level(model): return {'level': np.linspace(1, 2, 9)}
        @claim('It spans', across='level')
        @pytest.mark.parametrize('cut', [0, 0.5])
        def test_it_spans(measurements, cut): assert mean(measurements.pooled('level')) > cut
    """)
    project.run("--mech-models=a,c", report=True)
    cells = project.json()["cells"]
    assert len(cells) == 6
    for cell in cells:
        project.run(*shlex.split(cell["command"])[1:], report=True)
        assert [(each["params"], each["model"], each["verdict"]) for each in project.json()["cells"]] == [
            (cell["params"], cell["model"], "supported")
        ]


def test_a_claim_gets_its_figures_without_plotting_code_and_can_attach_its_own(project):
    project.write("""
        from matplotlib.figure import Figure

        @claim('It holds', models='a')
        def test_it(model):
            figure = Figure((2, 1))
            figure.subplots().plot([0, 1])
            attach(figure, 'Mine')
            attach([{'head': 'L0H0', 'effect': np.float32(0.5)}], 'My table')
            assert attention_sweep(model, PAIRS, 'previous')['L0H0'] > -1
    """)
    project.run(report=True).assert_outcomes(passed=1)
    assert sorted(each["kind"] for each in project.json()["attachments"].values()) == ["heatmap", "image", "table"]
    html = (project.path / "out/index.html").read_text()
    assert (html.count("data-picture='"), html.count("<td>L0H0<td>0.5")) == (2, 1)


def test_results_display_in_a_notebook_as_tables_and_plots(one):
    estimate = mean([1, 2, 4], name="<b>")
    assert "<td>2.33" in estimate._repr_html_()
    assert "&lt;b&gt;" in estimate._repr_html_()
    assert "<td>inconclusive" in (estimate > 2)._repr_html_()
    plotted = [
        patch_sweep(one.model, one.pairs, "resid", at="each"),
        patch_sweep(one.model, one.pairs, "neurons", screen=2),
        patch_sweep(one.model, one.pairs, "mlp"),
        steer(one.model, one.pairs, "L1H0"),
        separability(one.model.activations(one.pairs, "L1H0")),
        graph_series(one.model.attention(one.pairs[3].clean), 10),
    ]
    assert all("<table" in html and "data:image/png" in html for html in (each._repr_html_() for each in plotted))


@pytest.mark.parametrize(
    ("ends", "relation", "threshold", "words"),
    [
        ((0.48, 0.499), ">", [0.5], "smaller, 2.1% short of the threshold"),
        ((-0.04, 0.04), ">", [0.5], "absent"),
        ((-0.4, -0.2), ">", [0.5], "reversed"),
        ((-0.15, 0.13), ">", [0.5], "absent"),
        ((-0.1, 0.4), ">", [0.5], "absent or smaller"),
        ((-0.4, 0.1), ">", [0.5], "absent or reversed"),
        ((0.1, 0.3), "<", [0], "reversed"),
        ((-0.3, -0.2), "<", [-1], "smaller, 75% short of the threshold"),
        ((0.6, 0.8), "<", [0.5], "larger than claimed"),
        ((0.1, 0.2), "within", [0.5, 1], "below the claimed range"),
    ],
)
def test_a_miss_is_said_in_words(ends, relation, threshold, words):
    assert miss(Judged(sum(ends) / 2, *ends, 9, 0.01, "x", relation, threshold, Verdict.REFUTED)) == words


def test_a_rank_test_on_the_wrong_side_of_a_half_is_reversed():
    low, high = range(40), range(15, 55)
    assert miss(Judged.of(mann_whitney(low, high) > 0.5)) == "reversed"
    assert miss(Judged.of(mann_whitney(high, low) < 0.5)) == "reversed"
    assert miss(Judged.of(mann_whitney(high, low) > 0.95)).startswith("smaller")


def test_only_the_heads_that_a_verdict_tests_are_marked():
    results = effects()
    cell, ranked = next(cell for cell in results.cells if cell.in_scope), results.attachments["ranked"]
    unmarked = {key: value for key, value in ranked.items() if key != "marks"}
    assert as_tested(ranked, cell)["marks"] == as_tested(unmarked, cell)["marks"] == [[8, 4]]
    cell.evidence[0].name = "effect of L0H0, L1H1 and 3 more"
    assert as_tested(ranked, cell) == ranked


def test_a_pull_requests_summary_leads_with_what_changed_and_the_terminal_says_how_a_cell_misses():
    results = example()
    results.changes.insert(0, Departure("new", "alone on ant", "supported"))
    assert tables.markdown(results).startswith("# Changes: 1 flipped, 1 new\n\n- flipped: copying on bee")
    assert "Its claims on its own models: 1 reproduced. Published: an effect of 3." in tables.markdown(effects())
    assert "claimed > 1.5; smaller, 2% short of the threshold" in render(effects(), 200, verbose=True)


@pytest.mark.parametrize(("name", "start"), [("plot.pdf", b"%PDF"), ("plot.SVG", b"<?xml")])
def test_a_forest_plot_is_exported_for_a_paper(tmp_path, capsys, name, start):
    for results, claim in ((hostile(), "c"), (effects(), "effect")):
        write_results(tmp_path / "results.json", results)
        assert main(["forest", str(tmp_path), claim, "-o", str(tmp_path / name)]) == 0
        assert (content := (tmp_path / name).read_bytes()).startswith(start)
        assert b"<img" not in content
    assert start == b"%PDF" or all(part in content for part in (b"gpt2-xl", b"pooled over 3", b"3.40 [3.38, 3.42]"))
    assert main(["forest", str(tmp_path), "efect", "-o", str(tmp_path / name)]) == 2
    assert "Did you mean 'effect'" in capsys.readouterr().err


def test_a_report_has_the_helpers_fixtures_prompts_twin_and_commit_of_a_cell(project):
    project.pytester.makepyfile(lab="CUT = -99\nUNUSED = 1\ndef low(): return CUT")
    project.pytester.syspathinsert()
    project.write("""
        import lab
        @pytest.fixture
        def first(): return PAIRS[:3]
        @pytest.fixture
        def pairs(first): return first
        @claim('It holds', models='a')
        def test_it(model, pairs): assert logit_diff(model, pairs).within(lab.low(), 99)
    """)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in ("init -q", "add lab.py test_claims.py", "commit -qm claims"):
        subprocess.run([*git, *words.split()], cwd=project.path, check=True)
    project.run("--mech-controls", report=True)
    results = read_results(project.path / "out")
    (claim,), (cell,) = results.claims, results.cells
    own = {f"test_claims.py: {name}" for name in ("first", "pairs", "PAIRS")}
    assert set(claim.helpers) == {"lab.py: CUT", "lab.py: low", *own}
    assert claim.commit == subprocess.check_output([*git, "rev-parse", "HEAD"], cwd=project.path, text=True).strip()
    assert results.prompts[cell.prompts]["rows"][2] == [" store Paul to", " store Kate to", " Paul", " Kate"]
    assert cell.untrained[0].value != cell.evidence[0].value
    project.pytester.makepyfile(lab="def low(): return -98")
    project.run(report=True)
    assert {each["commit"] for part in ("claims", "cells") for each in project.json()[part]} == {f"{claim.commit}+"}
