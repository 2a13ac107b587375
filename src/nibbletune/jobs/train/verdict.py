"""How a run went, in plain words, and what to try next."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any

from nibbletune.figures import LOWER_IS_BETTER, counted, named_figures, number
from nibbletune.formats.run import Progress, ScoreRecord
from nibbletune.jobs.report.recital import Recital
from nibbletune.jobs.train.shortness import is_too_short
from nibbletune.objectives.objective import Objective
from nibbletune.settings import CHOSEN_BY_AUTO, TrainConfig, data_sets, flag_for
from nibbletune.shell import command_line
from nibbletune.tasks.task import Task
from nibbletune.training.auto.plateau import FEW_HELD_OUT
from nibbletune.training.commands import command_for

_NO_CHANGE = 0.01  # this and the next are shares of the first loss
_WIDE_GAP = 0.2
_SLIGHT = 0.05  # of what the held-out loss has gained
_MOST_LEARNT_BY_HEART, _EPOCHS_FOR_BY_HEART = 2000, 20
_OF_THE_SCHEDULE = {"warmup_ratio", "patience", "evals_per_epoch", "eval_split", *CHOSEN_BY_AUTO}
_OF_THE_SCHEDULE -= {"init"}


@dataclass(frozen=True)
class Verdict:
    findings: list[str]
    advice: str
    command: str | None

    def __str__(self) -> str:
        advice = f"{self.advice}:\n  {self.command}" if self.command else f"{self.advice}."
        return "\n".join([*self.findings, advice])


@dataclass(frozen=True)
class Judge:
    asked: TrainConfig  # as the user gave it
    config: TrainConfig  # with all that was chosen for the user
    progress: Progress
    after: ScoreRecord | None  # of the adapter that was written
    metrics: list[dict[str, Any]]
    task: Task
    objective: Objective
    recital: Recital | None

    def verdict(self) -> Verdict:
        if not self.progress.step:
            return Verdict(["Verdict: nothing was trained."], *self._with_auto())
        sign, advice = self._diagnosis()
        outcome = self._outcome()
        if sign.startswith("Underfitting") and self._has_improved:
            outcome = "the model improved, and it has more to learn."
        return Verdict([f"Verdict: {outcome}", *self._figures(), sign], *advice)

    def _outcome(self) -> str:
        if not self.after:
            return "nothing was held out, so how the model does on new examples is not known."
        if self.after.loss is None:
            return "the held-out loss is not finite, so the model is not usable."
        if self._gain is None:
            return "the model was not scored before this run, so there is nothing to compare."
        if self._has_improved:
            return "the model improved."
        return "the model got worse." if self._has_worsened else "the model has hardly changed."

    def _figures(self) -> Iterator[str]:
        if not self.after and self._training:
            name = "loss" if self.objective.loss_tells else "reward"
            first, last = (number(each if name == "loss" else -each) for each in self._training)
            yield f"On the training examples, the {name} went from {first} to {last}."
        if self.after and (changes := list(self._changes(self.progress.before, self.after))):
            held_out = self.progress.held_out
            where = counted(held_out, "held-out example") if held_out else "the held-out examples"
            rough = " That is few, so the figures are rough." * (0 < held_out < FEW_HELD_OUT)
            yield f"On {where}, {', and '.join(changes)}.{rough}"
        if self.recital:
            yield str(self.recital)

    def _changes(self, before: ScoreRecord | None, after: ScoreRecord) -> Iterator[str]:
        def change(name: str, old: str | None, new: str) -> str:
            return f"the {name} went from {old} to {new}" if old else f"the {name} is {new}"

        if (key := self._headline) in after.figures:
            ((name, new),) = named_figures({key: after.figures[key]}).items()
            old = named_figures({key: before.figures.get(key)}).get(name) if before else None
            yield change(name, old, new)
        if self.objective.loss_tells and after.loss is not None:
            old = number(before.loss) if before and before.loss is not None else None
            yield f"{change('loss', old, number(after.loss))} (lower is better)"

    def _diagnosis(self) -> tuple[str, tuple[str, str | None]]:
        """The sign that matters most, and the advice that follows from it."""
        config, auto = self.config, self.progress.auto
        if self.after and self.after.loss is None:
            sign = "Its numbers overflow, which a lower learning rate or float32 should prevent."
            return sign, self._again("To try both", lr=config.lr / 4, dtype="float32")
        if auto and auto.ended == "time" and config.time and not self._has_worsened:
            sign = "Underfitting is likely: --time ran out before the score had levelled off."
            return sign, self._again("To give it more time", time=4 * config.time)
        if is_too_short(config, self.progress.step, self.task) and "lr" not in self._chosen:
            steps = counted(self.progress.step, "step")
            sign = (
                f"Underfitting is likely: very little is learnt in {steps} at --lr {config.lr:g}."
            )
            return sign, self._with_auto()
        if not self.after:
            return "Overfitting cannot be seen without held-out examples.", self._with_auto()
        if self.recital and self.recital.trained_share < 0.5 and self._wants_every_row:
            sign = (
                "It stopped before it had learnt the rows by heart, since that no longer helped "
                "on other questions. Facts that only one row states are not learnt that way."
            )
            advice = "If the model is to repeat your answers, train on every row for longer"
            return sign, self._by_heart(advice)
        if lowest := self._earlier_best:
            sign = (
                f"Overfitting: the held-out score was better at step {lowest} than at the end, "
                "so the model has begun to learn its rows by heart."
            )
            return sign, self._again("To keep the best step", keep_best=True)
        if self._has_wide_gap and self._training and self.after.loss is not None:
            sign = (
                f"A sign of overfitting: the loss on the training examples is far lower, "
                f"{number(self._training[1])}. More examples, and more varied ones, would help."
            )
            return sign, self._use() if auto and self._has_improved else self._otherwise()
        if self._gain is not None and not self._has_improved:
            sign = "The learning rate may be wrong, or the data may not hold what is asked for."
            return sign, self._otherwise()
        if self._was_still_learning:
            sign = "Underfitting is likely: the model was still learning when the run ended."
            if "max_steps" not in self._chosen:
                return sign, self._with_auto()
            return sign, self._again("To train for longer", max_steps=2 * self.progress.step)
        return "There is no sign of overfitting or underfitting.", self._use()

    @property
    def _chosen(self) -> dict[str, Any]:
        return self.progress.auto.chosen if self.progress.auto else {}

    @property
    def _headline(self) -> str:
        return (self.after and self.objective.headline(self.task, self.after.figures)) or ""

    @cached_property
    def _gain(self) -> float | None:
        """The fall of the held-out loss, as a share of where it began."""
        before, after = self.progress.before, self.after
        if not (before and after) or before.loss is None or after.loss is None:
            return None
        return (before.loss - after.loss) / (max(abs(before.loss), abs(after.loss)) or 1)

    @cached_property
    def _metric_gain(self) -> float:
        """The same for the headline, which can move against the loss."""
        scores, key = (self.progress.before, self.after), self._headline
        values = [score.figures[key] for score in scores if score and key in score.figures]
        if len(values) < 2 or not any(values):
            return 0.0
        return (values[1] - values[0]) / max(map(abs, values)) * (-1) ** (key in LOWER_IS_BETTER)

    @property
    def _has_improved(self) -> bool:
        return self._gain is not None and self._overall > _NO_CHANGE

    @property
    def _has_worsened(self) -> bool:
        return self._gain is not None and self._overall < -_NO_CHANGE

    @property
    def _overall(self) -> float:
        return self._metric_gain if abs(self._metric_gain) > _NO_CHANGE else self._gain or 0.0

    @cached_property
    def _training(self) -> tuple[float, float] | None:
        """The training loss as it began, and over the last tenth of the steps that were kept."""
        key, sign = ("loss", 1) if self.objective.loss_tells else ("reward", -1)
        end = self.after.step if self.after else self.progress.step
        lines = (line for line in self.metrics if line["step"] <= end)
        if not (losses := [sign * line[key] for line in lines if line.get(key) is not None]):
            return None
        tenth = max(len(losses) // 10, 1)
        return fmean(losses[: min(tenth, 3)]), fmean(losses[-tenth:])

    @cached_property
    def _held_out_losses(self) -> dict[int, float]:
        return {m["step"]: m["eval_loss"] for m in self.metrics if m.get("eval_loss") is not None}

    @property
    def _margin(self) -> float:
        """A difference in held-out loss that is worth a word."""
        before, losses = self.progress.before, list(self._held_out_losses.values())
        first = before.loss if before and before.loss is not None else losses[0]
        return _SLIGHT * abs(first - min(losses))

    @property
    def _earlier_best(self) -> int | None:
        losses = self._held_out_losses
        if self.config.ends_at_best or self.progress.step not in losses:
            return None
        step = min(losses, key=losses.__getitem__)
        return step if losses[self.progress.step] - losses[step] > self._margin else None

    @property
    def _has_wide_gap(self) -> bool:
        if not (
            self._training and self.after and self.after.loss and self.objective.losses_compare
        ):
            return False
        first, last = self._training
        return last < self.after.loss / 2 and self.after.loss - last > _WIDE_GAP * first

    @property
    def _was_still_learning(self) -> bool:
        auto, losses = self.progress.auto, list(self._held_out_losses.values())
        if auto and auto.ended == "plateau":
            return False
        if len(losses) > 2:
            return losses[len(losses) * 2 // 3 - 1] - losses[-1] > self._margin
        # A new head that fits even its training examples badly has had too little.
        return bool(
            self.task.is_new and self._training and self._training[1] > self._training[0] / 3
        )

    @property
    def _wants_every_row(self) -> bool:
        has_levelled = bool(self.progress.auto and self.progress.auto.ended == "plateau")
        return self._examples <= _MOST_LEARNT_BY_HEART and has_levelled and self._has_improved

    @property
    def _examples(self) -> int:
        return sum(each.examples for each in self.progress.data)

    def _otherwise(self) -> tuple[str, str | None]:
        """After a bad result. If --auto had a free hand, the data is the likelier cause."""
        if not {"lr", "max_steps"} <= self._chosen.keys():
            return self._with_auto()
        names = [name for name in TrainConfig.model_fields if name.endswith("_column")]
        names += ["task", "objective", "template", "max_length", "encoding", "prompt"]
        flags = [("model", self.asked.model), *(("data", d) for d in data_sets(self.asked.data))]
        flags += [(name, value) for name in names if (value := getattr(self.config, name))]
        words = [word for name, value in flags for word in (flag_for(name), value)]
        command = command_line(["nibbletune", "preview", *words]) if self._data else None
        return "Next, check that the model sees your rows as you meant them", command

    def _with_auto(self) -> tuple[str, str | None]:
        if self._examples < 2 and not self.after:
            return self._by_heart(
                "One example is too few to hold any out. To train on it for longer"
            )
        advice = "Next, let --auto find the settings and measure the result"
        return self._again(advice, without=_OF_THE_SCHEDULE, auto=True)

    def _by_heart(self, advice: str) -> tuple[str, str | None]:
        longer = {"epochs": max(_EPOCHS_FOR_BY_HEART, 2 * self.config.epochs)}
        kept = {"lr": max(self.config.lr, 1e-3), "init": self.config.init}
        return self._again(advice, without={"auto", "time", *_OF_THE_SCHEDULE}, **longer, **kept)

    def _again(
        self, advice: str, without: set[str] | None = None, **changes: Any
    ) -> tuple[str, str | None]:
        """Into a new folder, so that this result stays."""
        out = self.asked.out
        stem = out.resolve().name
        folders = (
            (out.parent if out.name == stem else out / "..") / f"{stem}-{n}" for n in count(2)
        )
        kept = self.asked.model_fields_set - (without or set()) - {"push_to_hub"}
        settings = {name: getattr(self.asked, name) for name in kept} | changes
        settings["out"] = next(folder for folder in folders if not folder.exists())
        return advice, command_for(TrainConfig.model_construct(**settings))

    def _use(self) -> tuple[str, str | None]:
        out = self.asked.out
        if self.task.draws:
            prompt = self.asked.prompt or "a photo"
            words = ["generate", out, "--prompt", prompt, "--out", "picture.png"]
        elif self.task.has_turns:
            words = ["chat", out]
        else:
            words = ["predict", out, "--data", self._data or "ROWS", "--out", "predictions.csv"]
            words += ["--encoding", self.asked.encoding] if self.asked.encoding else []
        return "Next, try it", command_line(["nibbletune", *words])

    @property
    def _data(self) -> Path | None:
        given = [*data_sets(self.asked.eval_data), *data_sets(self.asked.data)]
        return given[0] if all(isinstance(each, Path) for each in given) else None
