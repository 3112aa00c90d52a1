"""The terminal keeps to its width, and says in words what an interval cannot."""

import re
from pathlib import Path

import pytest

from mechtest import Texts, Verdict, add_direction, fit_direction, logit_diff, reply_rate
from mechtest.cli import main
from mechtest.report.terminal import render
from mechtest.report.words import measured, miss, quantity
from mechtest.results.cells import Judged
from mechtest.results.storage import read_results


@pytest.mark.parametrize("width", [40, 80, 120])
@pytest.mark.parametrize("verbose", [False, True])
def test_no_line_passes_the_width(width, verbose):
    results = read_results(Path(__file__).parents[2] / "reports")
    results.claims = results.claims[:6]
    results.cells = [cell for cell in results.cells if cell.claim in {claim.id for claim in results.claims}]
    assert max(map(len, render(results, width, verbose=verbose).splitlines())) <= width


def test_the_summary_counts_as_the_page_does_and_v_gives_what_it_promises(tmp_path, capsys):
    def printed(*flags):
        assert main(["report", str(Path(__file__).parents[2] / "reports"), "-o", str(tmp_path), *flags]) == 0
        return " ".join(capsys.readouterr().out.split())

    short, page = printed(), (tmp_path / "index.html").read_text(encoding="utf-8")
    assert re.search(r"(\d+) untested\.", short)[1] == re.search(r"(\d+) are untested", page)[1]
    assert re.search(r"Wrong versions: (\d+) passed", short)[1] == re.search(r"(\d+) also held there", page)[1]
    assert "-v says in which" in short
    assert "also holds without training" not in short
    assert "also holds without training" in printed("-v")


def test_a_failure_keeps_to_the_width_counts_its_notes_and_has_a_command_that_a_shell_reads(project, monkeypatch):
    monkeypatch.setenv("COLUMNS", "70")
    project.write("""
        from mechtest.core import recording
        @claim('A statement that is a good deal too long for a terminal of seventy columns')
        def test_it_has_a_long_name_too(model):
            for index in range(9): recording.note(f'Note {index} goes on, and on, and on for a while.')
            assert near(0) > 1
    """)
    lines = project.run("-q", "--mech-models=a", "-rN").stdout.lines
    assert max(map(len, lines)) <= 70
    assert {"  9 notes, which -v shows", "9 notes on 1 claim, which -v shows."} <= set(lines)
    assert "'test_claims.py::test_it_has_a_long_name_too[a]' --mech-models a" in "\n".join(lines).replace("\\\n", "")


@pytest.mark.parametrize(
    ("numbers", "text"),
    [
        ((1.11, 0.98, 8.62, 16), "1.11 (at least 0.98)"),
        ((0.3, None, None, 1), "0.30 (too uncertain to bound)"),
        ((0.3, 0.3, 0.3, 1), "0.30 (exact)"),
        ((0.001, -0.2, 0.2, 16), "0.001 [-0.20, 0.20]"),
        ((0.0, 0.0, 0.17, 20), "0 [0, 0.17]"),
    ],
)
def test_an_interval_that_means_nothing_is_said_in_words(numbers, text):
    assert measured(Judged(*numbers, threshold=[0.5])) == text


def test_an_accuracy_at_chance_is_absent():
    assert (
        miss(Judged(0.52, 0.4, 0.64, 60, relation=">", threshold=[0.9], verdict=Verdict.REFUTED, chance=0.5))
        == "absent"
    )


def test_each_side_of_a_difference_is_named_by_what_differs(bench_of):
    one, other = bench_of("llama"), bench_of("gpt2")
    first, second = logit_diff(one.model, one.pairs[:5]), logit_diff(other.model, one.pairs[:5])
    assert (first - second).name == f"logit difference on {one.model.name} less that on {other.model.name}"
    assert (first - logit_diff(one.model, one.pairs[5:])).name == "logit difference on 5 units less that on 7 others"
    assert quantity("attention to ['S1', 'S2'], by logit_diff") == "attention to S1 and S2, by logit difference"


def test_each_column_of_replies_says_its_own_edit(one, record):
    direction, texts = fit_direction(one.model, one.pairs, "L1.resid_pre"), Texts([" Tom gave", " Anna met"])
    for model in (
        one.model,
        *(add_direction(one.model, *it) for it in ((direction, 2), (direction.random(), 2), (direction, 0))),
    ):
        reply_rate(model, texts, bool, max_new_tokens=2)
    assert [column.partition(" (")[0] for column in record.attachments[-1]["columns"]] == [
        "prompt", "no edit", "2 times a direction in L1.resid_pre added",
        "2 times a random direction in L1.resid_pre added", "nothing added",
    ]  # fmt: skip
