"""A paper's standing: matches, headlines and exceptions."""

import numpy as np
import pytest

from mechtest import Estimate, MechtestError, Verdict, mean, proportion
from mechtest.report.layout import Matrix
from mechtest.report.papers import answers
from mechtest.results.storage import read_results


@pytest.mark.parametrize("published", [4, -4])
@pytest.mark.parametrize(
    ("low", "high", "verdict", "size"),
    [
        (0.8, 1.2, "supported", "replicated"),
        (1.9, 2.1, "refuted", "larger"),
        (1.1, 1.4, "inconclusive", "larger"),
        (0.4, 0.6, "refuted", "smaller"),
        (0.03, 0.07, "refuted", "smaller"),
        (0.6, 0.9, "inconclusive", "smaller"),
        (-0.05, 0.05, "refuted", "absent"),
        (-0.6, -0.4, "refuted", "reversed"),
        (0.5, 1.5, "inconclusive", "unclear"),
    ],
)
def test_a_match_has_two_sides(published, low, high, verdict, size):
    ends = sorted(10 + share * published for share in (low, high))
    evidence = Estimate(sum(ends) / 2, *ends, 50).matches(10 + published, null=10)
    assert (evidence.verdict, evidence.size, evidence.threshold) == (
        verdict,
        size,
        tuple(sorted((10 + 0.75 * published, 10 + 1.25 * published))),
    )


def test_a_match_counts_from_chance_and_could_have_failed():
    share = proportion(np.arange(1000) < 900)
    assert (share.matches(0.9, null=0.5).verdict, share.matches(0.7, null=0.5).size) == ("supported", "larger")
    with pytest.raises(MechtestError, match="is not known"):
        share.matches(0.9)
    for within in (0, 1, "a"):
        with pytest.raises(MechtestError, match=r"within= is a share|finite number"):
            share.matches(0.9, within=within, null=0.5)


@pytest.mark.parametrize("truth", [0.75, 1.25])
def test_an_effect_at_the_edge_of_the_tolerance_seldom_matches(truth):
    rng = np.random.default_rng(0)
    verdicts = [mean(rng.normal(truth, 0.5, 100)).matches(1).verdict for _ in range(600)]
    assert 0 < verdicts.count(Verdict.SUPPORTED) <= 0.04 * 600


def test_a_paper_stands_by_its_headlines_alone(project):
    papers = {
        "Matched": ("near(1).matches(1)", "reproduced (its figure is matched; exploratory)"),
        "Half": ("near(2).replicates(1)", "reproduced (part of its figure is shown, with no upper bound; exploratory)"),
        "One of two": (
            "near(1).matches(1) & near(0.7).replicates(1)",
            "reproduced (part of its figure is shown, with no upper bound; exploratory)",
        ),
        "Sign": ("near(1) > 0", "reproduced (only a sign is shown; exploratory)"),
        "Twice": ("near(2).matches(1)", "not reproduced (the effect is there, and larger than published; exploratory)"),
        "Less": ("near(0.4).matches(1)", "not reproduced (the effect is smaller than published; exploratory)"),
    }
    claims = [(title, True, "a", body) for title, (body, _) in papers.items()]
    claims += [("Matched", False, "a", "near(1) < 0"), ("Side", False, "a", "near(1) > 0")]
    claims += [("Far", True, "b", "near(1) > 0"), ("Far", False, "a", "near(1) > 0")]
    claims += [("Both", True, "a", "near(1).matches(1)"), ("Both", True, "a", "near(1) > 0")]
    project.write(
        "".join(
            f"@claim('x', source={title!r}, headline={headline}, scope={scope!r})\n"
            f"def test_{index}(model): assert {body}\n"
            for index, (title, headline, scope, body) in enumerate(claims)
        )
    )
    project.run("--mech-models=a", report=True)
    standings = {answer.title: answer.standing for answer in answers(Matrix(read_results(project.path / "out")))}
    others = {"Side": "no headline is named", "Far": "untested", "Both": papers["Sign"][1]}
    assert standings == {title: words for title, (_, words) in papers.items()} | others
    for name in ("index.html", "summary.md"):
        assert all(words in (project.path / "out" / name).read_text() for words in standings.values())


def test_on_an_excepted_model_the_claim_must_fail(project):
    project.write("""
    @claim("x", scope=["a", "c"], exceptions="c")
    def test_as_the_paper_says(model): assert near(-1 if model.name == "c" else 1) > 0
    @claim("x", scope=["a", "c"], exceptions="c")
    def test_it_holds_there_too(model): assert near(1) > 0
    @claim("x", scope=["a", "c"], exceptions="c")
    def test_unsure_there(model): assert near(0 if model.name == "c" else 1) > 0
    @claim("x", scope="c", exceptions="c")
    def test_nothing_else(model): assert near(0) > 0

    @pytest.fixture
    def level(model): return {"level": near(-1 if model.name in "cd" else 1)}
    @claim("x", scope=list("abcd"), exceptions=["c", "d"], across="level", by_family=True)
    def test_by_family(measurements): assert all_of(it > 0 for it in measurements.by_model("level").values())
    """)
    project.run("--mech-models=a,b,c,d", report=True)
    claims = project.json()["claims"]
    assert [claim["reproduction"] for claim in claims] == [
        "reproduced",
        "not_reproduced",
        "reproduced",
        "untested",
        "reproduced",
    ]
    assert claims[0]["outcome"] == "fail"
    project.write("@claim('x', scope='a', exceptions='c')\ndef test_x(model): assert near(1) > 0")
    project.run().stdout.fnmatch_lines(["*Add c to scope=*"])
