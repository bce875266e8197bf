"""What a study of `run` adds to result.json. The field names are its keys, so they last."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

ModelName = Literal["base", "default", "best"]
MODELS: tuple[ModelName, ...] = ("base", "default", "best")
VerdictOutcome = Literal["real", "noise", "worse", "unconfirmed", "default", "untested", "none"]
PLAIN_TEXT = "plain text"
"""How the shape of such a source begins."""


class Record(BaseModel):
    model_config = ConfigDict(defer_build=True)

    def as_json(self) -> dict[str, Any]:
        """Only the fields that were given."""
        return self.model_dump(exclude_unset=True)


@dataclass(frozen=True)
class Gain:
    """Positive is better. The bounds are None where there is too little to resample."""

    value: float
    low: float | None
    high: float | None

    @property
    def is_real(self) -> bool:
        return self.low is not None and self.low > 0

    @property
    def is_harm(self) -> bool:
        return self.high is not None and self.high < 0


class ModelScores(Record):
    validation: float | None = None
    test: float | None = None
    validation_by_source: dict[str, float] | None = None
    test_by_source: dict[str, float] | None = None
    epochs: float | None = None
    """How long the kept checkpoint was trained."""
    metrics: dict[str, float] = {}
    """On the test set, or without one on the validation set."""


class Setup(Record):
    model: str
    revision: str | None
    adapter: str | None = None
    """The adapter on `model` that was trained further. The base scores are those with it."""
    method: str
    device: str
    dtype: str
    packed: bool
    sharded: bool = False
    micro_batch_tokens: int
    checkpointing: bool
    length: int
    """The tokens of one full run."""
    longest: int | None = None
    """The most that a trial may train, where the length is searched."""
    keep: Literal["best", "last"] = "last"
    epoch_tokens: int
    max_length: int
    labels: list[str] = []
    majority_baseline: bool = False
    """Whether the base scores are a constant guess's, since the model brought no head."""
    baseline: str = "majority class"
    """What that guess is called."""
    unit: str = "prompt"
    """That by which examples are grouped."""
    multimodal: bool = False
    """Whether the model was loaded whole, with its vision or audio tower."""
    unpacking: str | None = None
    """The class of transformers' that unpacks the base model, whose packed experts could take no adapter."""
    stop_tokens: list[int] = Field(default_factory=list)
    """What generation must stop at, where the base model's own settings would not."""
    validation_examples: int
    test_examples: int


class SourceUse(Record):
    name: str
    role: str
    format: str
    shape: str
    rows: int
    examples: int
    tokens: int
    exact: bool
    sized: bool
    splits: dict[str, int]
    skipped: int
    remarks: dict[str, int]
    share: float | None = None
    passes: float | None = None
    """For a training source, its share of a run and how often that run reads it."""

    @property
    def is_plain_text(self) -> bool:
        return self.shape.startswith(PLAIN_TEXT)


class ListedModel(Record):
    """One base model of a study of several."""

    name: str
    """The value of its trials' `model`."""
    model: str
    parameters: int
    charge: float
    """What one of its runs takes from a budget in runs."""
    base: float | None
    """Its validation score before training."""
    space: dict[str, Any]


class ModelStanding(ListedModel):
    trial: int | None
    validation: float | None
    """Its best trial, and that trial's score."""
    trials: int
    runs: float
    tokens_per_second: float | None
    """In training."""


class Description(Record):
    """What is known before the first trial."""

    metric: str
    task: str
    study: dict[str, Any]
    """The study file's keys, as given."""
    setup: Setup
    sources: list[SourceUse]
    versions: dict[str, str]
    base: ModelScores = ModelScores()
    startup_seconds: float = 0.0
    models: list[ListedModel] = []
    """In a study of several. All else here is then the leading model's."""

    @property
    def variant(self) -> str:
        """The task's exact name, such as multilabel where `task` is classify."""
        return str(self.study.get("task", self.task))

    @property
    def known_epoch(self) -> int | None:
        """Its tokens, unless the size of a source is unknown."""
        return (
            self.setup.epoch_tokens if all(use.sized for use in self.sources if use.role == "data") else None
        )


class GuardLosses(Record):
    tolerance: float
    base: float
    default: float | None = None
    best: float


class FinalRuns(Record):
    length: int
    default: float | None = None
    best: float | None = None
    """The values that they had in the search."""


class SeedRun(Record):
    seed: int
    best: float | None
    default: float | None
    gain: float | None


class OtherSeeds(Record):
    split: str
    runs: list[SeedRun]
    gain: Gain | None


class Mistake(Record):
    text: str
    label: str
    predicted: str
    confidence: float
    thumbnail: str | None = None
    """Of an image, whose name is `text`: a JPEG in Base64."""


class ClassReport(Record):
    """The best model's predictions, by class."""

    split: str
    labels: list[str]
    confusion: list[list[int]] | None
    """A row for each true class, and a column for each predicted one. None where there are many."""
    counts: list[list[int]] = []
    """The matrix without its zeros: a true class, a predicted one, and how many examples."""
    mistakes: list[Mistake]
    """The most confident ones."""

    @property
    def cells(self) -> dict[tuple[int, int], int]:
        """By true and predicted class. Format 1 stored only `confusion`."""
        whole = ([i, j, n] for i, row in enumerate(self.confusion or ()) for j, n in enumerate(row) if n)
        return {(true, said): count for true, said, count in self.counts or whole}


class ScoredExample(Record):
    source: str
    prompt: str
    reference: str
    rejected: str | None = None
    answer: str | None
    score: float


class WorstExamples(Record):
    """The held-out examples on which the best model scores worst, the worst first."""

    split: str
    examples: list[ScoredExample]


class RewardedAnswer(Record):
    prompt: str
    answer: str
    reward: float
    rewards: dict[str, float]
    """Each one that applies, before its weight."""


class SuspectRow(Record):
    source: str
    row: int
    """Counted from 1."""
    score: float
    """From 0 to 1: the higher, the more wrong it looks."""
    prompt: str | None = None
    reference: str | None = None
    """The texts of the first few."""


class Conclusion(Record):
    """What holds from the end of the search until another segment starts."""

    samples: list[dict[str, str | None]] = []
    worst: WorstExamples | None = None
    best_rewarded: list[RewardedAnswer] = []
    """The best model's answers on the split of `worst`, the best first."""
    sources: list[SourceUse] = []
    data_wait_share: float = 0.0
    repeat_tokens: int = 0
    classes: ClassReport | None = None
    fields: dict[str, float] = {}
    """With the metric json_fields, how often the best model has each one right."""
    guess: float | list[float] | None = None
    """The constant output that stands for the base model."""
    guard: GuardLosses | None = None
    final: FinalRuns | None = None
    base: ModelScores | None = None
    default: ModelScores | None = None
    best: ModelScores | None = None
    trained_on: ModelScores | None = None
    """The default stopped early, or trained as long as the winner, if the budget got that far."""
    gain: Gain | None = None
    training_gain: Gain | None = None
    length_gain: Gain | None = None
    tuning_gain: Gain | None = None
    """The last two add up to `gain`."""
    suspect_rows: list[SuspectRow] = []
    gain_over_base: Gain | None = None
    confirm: OtherSeeds | None = None
    importances: dict[str, float] | None = None
    importances_note: str = ""
    mixture: dict[str, dict[str, Any]] | None = None
    outcome: VerdictOutcome = "untested"
    verdict: str | None = None
    advice: list[str] | None = None
    verdict_seconds: float | None = None
    """Set last, once best/ is written."""
