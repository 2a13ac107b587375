"""Distillation: at each token of an answer, the model must give the odds that a teacher gives.

The loss is the mean KL divergence from the teacher to the model. Logits exist for only a few tokens
at a time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch.nn import functional

from nibbletune import kernels
from nibbletune.data.examples import Example, Examples
from nibbletune.errors import NibbletuneError
from nibbletune.hf.loading import context_length
from nibbletune.models.loading import load_source, parse_quant
from nibbletune.models.plan import ModelPlan, skeleton_of
from nibbletune.models.sources import Source, resolve
from nibbletune.objectives.objective import Demands, Objective, Score
from nibbletune.objectives.passes import in_batches, own_passes
from nibbletune.processes import Processes
from nibbletune.tasks.causal_lm import CausalLM
from nibbletune.tasks.reader import Reader
from nibbletune.tasks.task import Task
from nibbletune.tasks.token_loss import SummedLoss, summed_loss

_LOGITS_AT_ONCE, _FEWEST_TOKENS = 1 << 23, 32


class Distill(Objective):
    name, takes = "distill", ("teacher", "teacher_quant", "temperature")
    implied_by, requires = ("teacher",), "teacher"
    defaults: ClassVar = {"lr": 1e-4}
    headlines, first_trial_lr = ("top1_agreement",), 1e-4
    exact_forward = True  # or the adapter would learn to undo the integers' rounding too
    if_no_loss = "The model already equals its teacher."

    @cached_property
    def _source(self) -> Source:
        source = resolve(self.settings.teacher)
        if not CausalLM.stored_in(source):
            raise NibbletuneError(f"--teacher {self.settings.teacher} is not a language model.")
        return CausalLM().applied_to(source)

    def require_possible(self, reader: Reader) -> None:
        name = self.settings.teacher
        theirs, ours = CausalLM().tokenizer(self._source), reader.tokenizer
        words, known = ours.get_vocab(), theirs.get_vocab()
        # The two may differ in added tokens, so long as the data has none of those.
        self._unknown = {token for word, token in words.items() if known.get(word) != token}
        if self._unknown - ours.added_tokens_decoder.keys() or (
            {token for word, token in known.items() if word not in words}
            - theirs.added_tokens_decoder.keys()
        ):
            raise self._other_vocabulary(f"--teacher {name} has another vocabulary")
        self._tokenizer = ours

    def look_over(self, examples: Examples) -> None:
        name, unknown = self.settings.teacher, torch.tensor([*self._unknown], dtype=torch.int32)
        if examples.lengths.max() > (context := context_length(self._source.config()) or 2**31 - 1):
            raise NibbletuneError(f"{name} reads {context:,} tokens. Pass --max-length {context}.")
        for example in examples if self._unknown else ():
            if len(used := example.tokens[torch.isin(example.tokens, unknown)]):
                word = self._tokenizer.convert_ids_to_tokens(int(used[0]))
                raise self._other_vocabulary(f"The vocabulary of --teacher {name} lacks {word}")

    def demands(self, examples: Examples) -> Demands:
        source, quant = self._source, parse_quant(self.settings.teacher_quant)
        teacher = ModelPlan(source, quant, None, skeleton_of(source))
        return Demands(super().demands(examples).shared, second_model=teacher)

    @contextmanager
    def attached(self, task: Task, model: Any, spare_memory: float | None) -> Iterator[None]:
        place = {"device": model.device, "dtype": model.dtype}
        teacher = load_source(self._source, quant=parse_quant(self.settings.teacher_quant), **place)
        with summed_loss(teacher.requires_grad_(False)) as self._teacher:
            yield
        del self._teacher

    def accumulate_gradients(
        self, runner: SummedLoss, examples: list[Example], processes: Processes, loss_scale: float
    ) -> float:
        targets = sum(example.targets for example in examples)
        return self._totals(runner, examples, processes, loss_scale / targets)[0] / targets

    @torch.no_grad()
    def score(
        self, task: Task, runner: Any, examples: Examples, processes: Processes, *, shown: bool
    ) -> Score:
        runner.model.eval()
        loss, agreed, targets = 0.0, 0.0, 0
        for batch in in_batches(examples, processes, shown=shown):
            divergence, count = self._totals(runner, batch, processes)
            loss, agreed = loss + divergence, agreed + count
            targets += sum(example.targets for example in batch)
        return Score(loss / targets, targets, {"top1_agreement": agreed / targets})

    def _totals(
        self, runner: SummedLoss, examples: list[Example], processes: Processes, gain: float = 0
    ) -> list[float]:
        """The divergence and, without gradients, how often both models choose the same token."""
        totals = torch.zeros(2, device=runner.model.device)
        for group, weight in own_passes(runner, examples, processes):
            with runner.pool.one_pass():
                totals += weight * self._pass(runner, group, gain * weight)
        return [sum(each) for each in zip(*processes.gathered(totals.tolist()), strict=True)]

    def _pass(self, runner: SummedLoss, examples: list[Example], gain: float) -> torch.Tensor:
        with torch.no_grad():
            taught = self._teachers_inputs(examples)
        inputs, words = (
            runner.head_inputs(examples),
            runner.model.config.get_text_config().vocab_size,
        )
        size, totals, grads = max(_LOGITS_AT_ONCE // words, _FEWEST_TOKENS), [], []
        for own, theirs in zip(inputs.detach().split(size), taught.split(size), strict=True):
            logits = self._softened(runner.logits(own.requires_grad_(torch.is_grad_enabled())))
            wanted = self._softened(self._teacher.logits(theirs))
            # Either head may have more rows than there are tokens.
            if spare := logits.shape[1] - wanted.shape[1]:
                wanted = functional.pad(wanted, (0, spare), value=-torch.inf)
            divergences, grad = kernels.backend_for(logits).divergence(logits.detach(), wanted)
            if logits.requires_grad:
                logits.backward(grad.mul_(gain))
                grads.append(own.grad)
            agreed = divergences[:0] if grads else logits.argmax(1) == wanted.argmax(1)
            totals.append(torch.stack([divergences.sum(), agreed.sum().to(divergences.dtype)]))
        if inputs.requires_grad:
            inputs.backward(torch.cat(grads))
        return torch.stack(totals).sum(0)

    def _softened(self, logits: torch.Tensor) -> torch.Tensor:
        return logits if self.settings.temperature == 1 else logits / self.settings.temperature

    def _teachers_inputs(self, examples: list[Example]) -> torch.Tensor:
        """It may need smaller passes than the model."""
        rows = dict[int, torch.Tensor]()
        for group in self._teacher.passes(examples):
            counts = [example.targets for example in group]
            inputs = self._teacher.head_inputs(group).split(counts)
            rows.update(zip(map(id, group), inputs, strict=True))
        return torch.cat([rows[id(example)] for example in examples])

    def _other_vocabulary(self, fault: str) -> NibbletuneError:
        return NibbletuneError(
            f"{fault}, so the model cannot imitate it. Have it write the answers instead: "
            f"`nibbletune predict {self.settings.teacher} --data DATA --out answers.jsonl`, and "
            "then train on that file with --completion-column prediction."
        )


OBJECTIVE = Distill
