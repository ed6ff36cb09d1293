"""What a run measures: each session's scores and each exchange's traffic. Checkpoints and records hold it."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from ffscil.protocol import metrics

Tally = Annotated[int, Field(ge=0, lt=2**63)]


class Stored(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Score(Stored):
    correct: list[Tally]  # per class
    routed: Tally | None  # test images sent to their own task's prompt
    novel_loss: float | None


class SiteScore(Stored):
    name: str
    total: Tally  # of the test images that are this site's own, which may be none
    correct: Tally


class Breakdown(Stored):
    """Where the final model goes wrong under the strict protocol. `protocol/evaluation.py` limits the lists."""

    # The confusion matrix without its diagonal and its zeros: true class, answer and number of images, the commonest
    # first. Older records have only the first 200.
    confusions: list[tuple[Tally, Tally, Tally]]
    sites: list[SiteScore] = []  # where the data names them: the clients in order, then sites that only test
    mistakes: list[tuple[Tally, Tally]] = []  # a wrong test image's row in the data, and the answer that it got


class Session(Stored):
    total: list[Tally]  # test images per class; a single site may have none of some
    protocols: dict[str, Score]
    by_batch_size: dict[int, Score]  # `released` in the last session, for methods that it affects
    breakdown: Breakdown | None = None  # in the last session; older records have none

    @model_serializer(mode="wrap")
    def _without_empty_breakdown(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leave an absent breakdown out, so that a session is written again just as it was read."""
        return {key: value for key, value in serialize(self).items() if value is not None}

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        for score in (*self.protocols.values(), *self.by_batch_size.values()):
            if not all(right <= total for right, total in zip(score.correct, self.total, strict=True)):
                raise ValueError("the counts of correct and total images disagree")
        return self

    @model_validator(mode="after")
    def _breakdown_fits(self) -> Self:
        if self.breakdown is None:
            return self
        classes = [label for true, answer, _ in self.breakdown.confusions for label in (true, answer)]
        classes += [answer for _, answer in self.breakdown.mistakes]
        if any(label >= len(self.total) for label in classes):
            raise ValueError("the breakdown names a class that the session does not have")
        if any(site.correct > site.total for site in self.breakdown.sites):
            raise ValueError("a site's counts of correct and total images disagree")
        return self


class Exchange(Stored):
    task: int
    round: int
    phase: str
    clients: list[int]
    bytes_down: Tally  # summed over the clients
    bytes_up: Tally
    trained_values: Tally  # the most of any one client
    shared_values: Tally
    losses: dict[str, float]  # mean over the clients


class RoundScore(Stored):
    """The strict accuracy, in percent, that a task would have ended with after one of its earlier rounds."""

    task: Tally
    round: Tally
    accuracy: Annotated[float, Field(ge=0, le=100)]


class History(Stored):
    """What has been measured so far."""

    sessions: list[Session] = []
    exchanges: list[Exchange] = []
    round_scores: list[RoundScore] = []  # only under evaluation.every_round; a task's last round has its session
    train_seconds: list[float] = []  # per task
    test_seconds: list[float] = []
    peak_memory_bytes: Tally = 0
    peak_device_bytes: Tally = 0
    shared_cores: bool = False  # other work used the processor, so the times are too long

    @model_validator(mode="after")
    def _every_class_is_tested(self) -> Self:
        if not all(all(session.total) for session in self.sessions):
            raise ValueError("a session has a class without test images")
        return self

    def metrics_at(self, session: int, protocol: str) -> dict[str, float | None]:
        total, score = self.sessions[session].total, self.sessions[session].protocols[protocol]
        routing = None if score.routed is None else 100 * score.routed / sum(total)
        figures = metrics.session_metrics(score.correct, total, len(self.sessions[0].total))
        return figures | {"routing": routing, "novel_loss": score.novel_loss}
