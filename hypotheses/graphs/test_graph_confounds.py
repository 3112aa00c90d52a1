"""Our own claims on attention graphs: within each model, and with what confounds the paper's test held fixed."""

import numpy as np
import pytest

from mechtest import ask, claim, proportion
from mechtest.hypotheses.graphs.ranking import CHOICES, WRONG, features_of, right_over_wrong
from mechtest.hypotheses.protocol import BEHAVIOUR, restated
from mechtest.hypotheses.sources import OURS

OWN, JUDGE = OURS.at("on attention graphs"), "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CONFOUNDED = "Right and wrong answers also differ in length and in kind of question, and the hub is a fixed token."
STRATIFIED = (
    "Answers are compared only within a model. The paper's test pools the models, so it also counts that larger ones "
    "are right more often and have other graphs, and the two can disagree."
)
TOGETHER = restated(
    "It was tested on each model alone, at each exact length, which left nearly every cell inconclusive."
)
#: Tokens. Answers whose lengths fall in one band of this width count as equally long.
BAND = 4


def own(statement, **options):
    return claim(statement, source=OWN, **{"threshold_from": "sign", "control": WRONG} | options)


@pytest.fixture
def features(model, questions):
    return features_of(ask(model, questions))


def within_models(name, measurements):
    values, right = map(measurements.pooled, (name, "correct"))
    return right_over_wrong(name, values, np.asarray(right), measurements.models(name))


def like_for_like(name, measurements):
    values, right, kinds, lengths = map(measurements.pooled, (name, "correct", "kind", "length"))
    alike = zip(measurements.models(name), kinds, np.asarray(lengths) // BAND, strict=True)
    return right_over_wrong(name, values, np.asarray(right), np.array([f"{a} {b} {c}" for a, b, c in alike]))


@own("Max PageRank is higher for correct answers", caveat=CONFOUNDED, alternatives=CHOICES)
def test_pagerank_is_higher_when_correct(answers, setting):
    assert right_over_wrong("max PageRank", answers.graphs(**setting).max_pagerank, answers.correct) > 0.5


@own("Clustering is lower for correct answers", caveat=CONFOUNDED, alternatives=CHOICES)
def test_clustering_is_lower_when_correct(answers, setting):
    assert right_over_wrong("clustering", answers.graphs(**setting).clustering, answers.correct) < 0.5


@own("Degree does not differ with correctness", threshold_from="ours", caveat=CONFOUNDED, alternatives=CHOICES)
def test_degree_does_not_differ(answers, setting):
    assert right_over_wrong("degree", answers.graphs(**setting).mean_degree, answers.correct).within(0.4, 0.6)


@own("Within any model, max PageRank is higher for correct answers", caveat=STRATIFIED, across="features")
def test_pagerank_is_higher_over_all_models(measurements):
    assert within_models("max PageRank", measurements) > 0.5


@own("Within any model, clustering is lower for correct answers", caveat=STRATIFIED, across="features")
def test_clustering_is_lower_over_all_models(measurements):
    assert within_models("clustering", measurements) < 0.5


@own("Within any model, degree does not differ", threshold_from="ours", caveat=STRATIFIED, across="features")
def test_degree_does_not_differ_over_all_models(measurements):
    assert within_models("degree", measurements).within(0.4, 0.6)


@own("For one model, kind and length, max PageRank is higher when correct", amendments=TOGETHER, across="features")
def test_pagerank_is_higher_for_like_answers(measurements):
    assert like_for_like("max PageRank", measurements) > 0.5


@own("For one model, kind and length, clustering is lower when correct", amendments=TOGETHER, across="features")
def test_clustering_is_lower_for_like_answers(measurements):
    assert like_for_like("clustering", measurements) < 0.5


@own(
    "For one model, kind and length, degree does not differ",
    threshold_from="ours",
    amendments=TOGETHER,
    across="features",
)
def test_degree_does_not_differ_for_like_answers(measurements):
    assert like_for_like("degree", measurements).within(0.4, 0.6)


@own(
    "As a judge of its own replies, the model agrees with the word grader on 90%",
    models=JUDGE,
    threshold_from="ours",
    control=BEHAVIOUR,
)
def test_a_judge_agrees_with_the_word_grader(model, questions, answers):
    judged = ask(model, questions, grader=model)
    assert proportion(judged.correct == answers.correct, name="agreement with the word grader") > 0.9
