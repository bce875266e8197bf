"""The held-out examples on which a language model scores worst, for the report."""

from tunestream.finetune.context import TrainingContext
from tunestream.finetune.samples import illustrations
from tunestream.search.ranking import Ranking
from tunestream.store.records import ScoredExample, WorstExamples
from tunestream.text.examples import Tokens
from tunestream.train.generation import answer_room
from tunestream.train.references import split_at_answer
from tunestream.train.scores import Scores

_COUNT = 8
_MOST_CHARACTERS = 2000


def worst_examples(context: TrainingContext, split: str, scores: Scores) -> WorstExamples:
    """`scores` are those of the model as it stands. An example with the best score of all is no error."""
    ranking = Ranking(str(context.metric.direction))
    scored = [
        (float(value), example)
        for name, examples in context.held_out(split).examples.items()
        for value, example in zip(scores.by_example(name), examples, strict=True)
    ]
    scored.sort(key=lambda pair: -ranking.loss(pair[0]))
    best = scored[-1][0]
    all_wrong = best == 0 and ranking.maximizes
    worst = [pair for pair in scored[:_COUNT] if pair[0] != best or all_wrong]
    examples, most_tokens = [example for _, example in worst], context.choices.sample_tokens
    if worst and context.metric.generates:  # The score is that of the whole answer.
        most_tokens = context.metric.max_new_tokens or answer_room(example for _, example in scored)
    is_answered = worst and examples[0].rejected is None
    answers = illustrations(context, examples, most_tokens) if is_answered else []

    def text(tokens: Tokens, part: int) -> str:
        whole: str = context.encoder.tokenizer.decode(
            split_at_answer(tokens)[part], skip_special_tokens=bool(part), clean_up_tokenization_spaces=False
        )
        half = _MOST_CHARACTERS // 2
        return whole if len(whole) <= _MOST_CHARACTERS else f"{whole[:half]} [...] {whole[-half:]}"

    return WorstExamples(
        split=split,
        examples=[
            ScoredExample(
                source=example.source,
                prompt=text(example.tokens, 0),
                reference=text(example.tokens, 1),
                rejected=text(example.rejected, 1) if example.rejected else None,
                answer=answers[index].text if answers else None,
                score=value,
            )
            for index, (value, example) in enumerate(worst)
        ],
    )
