"""The catalogue counts papers by standing, and says which greens did not confirm."""

from mechtest.cli import main
from mechtest.report.catalogue import catalogue
from mechtest.results.storage import read_results

PAPERS = {
    "Matched": ("a", "near(1).matches(1)"),
    "Larger": ("a", "near(2).matches(1)"),
    "Smaller": ("a", "near(0.4).matches(1)"),
    "Sign": ("a", "near(1) > 0"),
    "Reversed": ("a", "near(-1).matches(1)"),
    "Unsure": ("a", "near(0) > 0"),
    "Far": ("lab/large", "near(1) > 0"),
}


def test_papers_are_counted_by_the_standing_of_their_headlines(project):
    project.write(
        "".join(
            f"@claim('x', source={title!r}, headline=True, scope={scope!r})\ndef test_{title}(model): assert {body}\n"
            for title, (scope, body) in PAPERS.items()
        )
        + "@claim('A side claim', source='Far', scope='a')\ndef test_side(model): assert near(1).matches(1)\n"
    )
    project.run("--mech-models=a", report=True)
    text = catalogue(read_results(project.path / "out"))
    counts = {
        "reproduced (matched)": 1,
        "reproduced (sign only)": 1,
        "not reproduced (other size)": 2,
        "not reproduced (bar missed)": 1,
        "undecided": 1,
        "untested": 1,
    }
    assert [kind for kind, count in counts.items() if f"| {kind} | {count} |" not in text] == []
    assert "mechtest run test_claims.py --mech-models lab/large" in text


def test_a_green_that_did_not_confirm_is_counted_and_an_unconfirmed_one_is_marked(project):
    project.write("""
        def level(seed, later): return near(1 + seed % 997 / 1e4 if seed == 0 or later else -1)
        @claim('It lasts', source='Paper', scope='a', headline=True)
        def test_lasts(model, mech_seed): assert level(mech_seed, True) > 0
        @claim('It fades', source='Paper', scope='a')
        def test_fades(model, mech_seed): assert level(mech_seed, False) > 0
    """)
    project.run("--mech-models=a,c", "--mech-update", "--mech-report=explored")
    project.run("--mech-register")
    project.run("--mech-models=a", "--mech-confirm", "--mech-update", "--mech-report=confirmed")
    assert main(["report", "explored", "confirmed", "-o", "out"]) == 0
    text = catalogue(read_results(project.path / "out"))
    assert "Of 2 exploratory greens that had a confirmation run, 1 did not confirm (1 refuted)." in text
    own, others = next(line for line in text.splitlines() if "It lasts" in line).split(" | ")[-2:]
    assert ("°" in own, "°" in others) == (False, True)


def test_a_grid_says_how_often_the_verdict_survives(project):
    project.write("""
        @claim('It holds', source='Paper', scope='a', alternatives={'level': [2, -3], 'scale': [2]}, crossed=True)
        def test_it(model, setting): assert near(setting.get('level', 1) * setting.get('scale', 1)) > 0
    """)
    project.run("--mech-models=a", "--mech-controls", report=True)
    assert "| It holds | a | 4 supported, 2 refuted | -6.00 to 4.00 |" in catalogue(read_results(project.path / "out"))
