"""How often a model's replies have some property."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from mechtest.core import Estimate, MechtestError, recording
from mechtest.measurements.metrics import Scoring
from mechtest.model.model import Model, experiment_on
from mechtest.prompts import Texts
from mechtest.runtime.experiments import Experiment
from mechtest.runtime.tokens.framing import yes_or_no
from mechtest.sites import spend_if_selected_on
from mechtest.stats import Array, proportion


@dataclass(frozen=True, eq=False, repr=False)
class Rate(Estimate):
    """`replies` has each prompt's samples."""

    replies: list[list[str]] = field(default_factory=list, kw_only=True)


def reply_rate(
    model: Model,
    texts: Texts,
    judge: Callable[[str], bool],
    *,
    max_new_tokens: int = 32,
    temperature: float = 0.0,
    samples: int = 1,
) -> Rate:
    """The share of replies for which `judge(reply)` is true. The unit is the prompt, and the cell keeps the replies.

    Replies are greedy, or with a `temperature` drawn by the run's seed. Rates on the same prompts subtract as pairs.
    Each text gets `samples` replies of up to `max_new_tokens`. It gives a `Rate`, an estimate with its replies.

        assert reply_rate(steered, prompts, is_french) - reply_rate(model, prompts, is_french) > 0.5
    """
    if isinstance(judge, Model) or not callable(judge):
        raise MechtestError(
            f"The judge is a function of a reply; got {judge!r:.60}. To let a model judge, give it its question: "
            "model_judge(model, 'Is this text in French?')."
        )
    if not isinstance(texts, Texts):
        raise MechtestError(f"Expected Texts; got {type(texts).__name__}. Wrap strings as Texts(strings).")
    if not (
        all(isinstance(count, int) and count > 0 for count in (max_new_tokens, samples)) and 0 <= temperature < math.inf
    ):
        raise MechtestError("max_new_tokens and samples are whole numbers from 1 up, and temperature is 0 or more.")
    if samples > 1 and not temperature:
        raise MechtestError(f"At temperature 0, all {samples} samples would be the same. Set a temperature, such as 1.")
    experiment = experiment_on(model, texts, room=max_new_tokens)
    spend_if_selected_on(experiment.model, [edit.site for edit in experiment.edits], texts)
    seeds = (int(recording.digest([recording.current().seed, sample]), 16) for sample in range(samples))
    drawn = [
        experiment.generate(max_new_tokens, one_line=False, sampling=(temperature, seed) if temperature else None)
        for seed in seeds
    ]
    replies = [
        [experiment.tokens.reply(sampled.clean, ids) for ids in example]
        for sampled, *example in zip(experiment.examples, *drawn, strict=True)
    ]
    judged = np.array([[_judged(judge, reply) for reply in of_prompt] for of_prompt in replies])
    who, what = model.name + experiment.edited, getattr(judge, "__name__", "the judge").replace("<lambda>", "the judge")
    if empty := sum(not reply.strip() for of_prompt in replies for reply in of_prompt):
        recording.note(f"{empty} of {judged.size} replies of {who} are empty, and were judged as they are.")
    if cut := sum(len(ids) == max_new_tokens for of_sample in drawn for ids in of_sample):
        recording.note(f"{cut} of {judged.size} replies of {who} were cut at the limit of {max_new_tokens} tokens.")
    heading = f"{experiment.edited.edits or 'no edit'} ({model.name.rpartition('/')[2]}, by {what})"
    _keep_beside_others(experiment, texts, heading, replies, judged)
    return Rate(
        **vars(proportion(judged, name=experiment.edited.measuring(f"rate of {what}"), groups=experiment.units)),
        replies=replies,
    )


def _judged(judge: Callable[[str], bool], reply: str) -> bool:
    try:
        said = judge(reply)
    except MechtestError:
        raise
    except Exception as error:
        raise MechtestError(
            f"The judge raised {type(error).__name__}: {error}. It was given {reply!r:.200}."
        ) from error
    if not (isinstance(said, int | np.bool_ | np.integer) and said in (0, 1)):
        raise MechtestError(f"The judge gave {said!r:.60} for {reply!r:.200}. Make it return True or False.")
    return bool(said)


def _keep_beside_others(
    experiment: Experiment, texts: Texts, heading: str, replies: list[list[str]], judged: Array
) -> None:
    """The cell has one table for these prompts, and each rate on them adds a column."""
    kept, key = (
        recording.current().attachments,
        recording.digest([[example.clean for example in experiment.examples], judged.shape]),
    )
    prompts = [[text.text] for text in texts for _ in replies[0]]
    title = "Replies, with ✓ where the judge said yes"
    new = {"kind": "table", "title": title, "columns": ["prompt"], "rows": prompts, "prompts": key}
    table = next((attachment for attachment in kept if attachment.get("prompts") == key), new)
    column = [f"{'✓' if yes else '✗'} {reply}" for reply, yes in zip(sum(replies, []), judged.flat, strict=True)]  # noqa: RUF017
    if (heading, *column) not in zip(table["columns"], *table["rows"], strict=True):
        rows = [[*row, reply] for row, reply in zip(table["rows"], column, strict=True)]
        kept[:] = [
            *(attachment for attachment in kept if attachment is not table),
            table | {"columns": [*table["columns"], heading], "rows": rows},
        ]


def model_judge(model: Model, question: str) -> Callable[[str], bool]:
    """A judge for `reply_rate`: whether a loaded model, shown a reply and a question about it, prefers Yes to No."""
    if not (isinstance(model, Model) and isinstance(question, str) and question.strip()):
        raise MechtestError("model_judge takes a loaded model and a question that has the answer Yes or No.")

    def judge(reply: str) -> bool:
        asked = yes_or_no(model.encoding.spec, model.encoding.tokenizer, [f"Text: {reply}\n{question} Say Yes or No."])
        recording.note(f"The replies are model-labelled, by {model.name}.")
        recording.depends_on("grader", f"judged by {model.name}: {question}")
        scoring = Scoring(model, asked, "logit_diff")
        return bool(scoring.outcomes("clean").base[0] > 0)

    judge.__name__ = f"Yes to {question!r}"
    return judge
