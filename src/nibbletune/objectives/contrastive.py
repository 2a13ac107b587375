"""An anchor must lie closer to its own positive than to every other positive and negative.

An example's parts are its anchor, its positive and its negatives. The loss is the cross entropy
of scaled cosines, over the candidates of the whole step. A step's texts may need many passes, so
their vectors come first, and each pass then runs again to take its vectors' gradients.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

from nibbletune.data.examples import Example, Examples
from nibbletune.kernels import sent
from nibbletune.objectives.objective import Objective, Score
from nibbletune.objectives.passes import own_passes
from nibbletune.processes import ONE_PROCESS, Processes
from nibbletune.progress import progress_bar
from nibbletune.tasks.task import Outcome, Runner, Task

_SCALE = 20.0  # sentence-transformers' default
_ANCHORS_AT_ONCE = 256

Pass = tuple[list[Example], int]


@dataclass(frozen=True)
class _Texts:
    """Every text of some examples, in order."""

    texts: list[Example]
    places: list[tuple[int, int]]  # of each candidate: its example, and its part there
    anchors: torch.Tensor  # these two are indices of `texts`
    candidates: torch.Tensor
    positives: torch.Tensor  # each anchor's own, as an index of `candidates`
    contents: torch.Tensor  # of each candidate: a number that equal texts share

    @classmethod
    def of(cls, examples: Sequence[Example] | Examples) -> "_Texts":
        parts = [example.parts() for example in examples]
        texts = [text for each in parts for text in each]
        places = [(row, part) for row, each in enumerate(parts) for part in range(len(each))]
        roles = torch.tensor([part for _, part in places])
        anchors, candidates = (roles == 0).nonzero()[:, 0], roles.nonzero()[:, 0]
        numbers: dict[bytes, int] = {}
        contents = [numbers.setdefault(t.tokens.numpy().tobytes(), len(numbers)) for t in texts]
        return cls(
            texts,
            [place for place in places if place[1]],
            anchors,
            candidates,
            (roles[candidates] == 1).nonzero()[:, 0],
            torch.tensor(contents)[candidates],
        )

    def judged(self, vectors: torch.Tensor, rows: slice) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss of each of those anchors, and the candidate that is nearest to it."""
        own, device = self.positives[rows], vectors.device
        anchors, candidates = (
            functional.normalize(vectors[sent(chosen, device)], dim=1)
            for chosen in (self.anchors[rows], self.candidates)
        )
        copies = self.contents[own, None] == self.contents
        copies[range(len(own)), own] = False
        logits = (_SCALE * anchors @ candidates.T).masked_fill(sent(copies, device), -torch.inf)
        return functional.cross_entropy(logits, sent(own, device), reduction="none"), logits.argmax(
            1
        )

    def assembled(
        self, passes: list[Pass], outputs: list[torch.Tensor], processes: Processes
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The vectors of every process, and the rows of them that each pass gave."""
        index_of = {id(text): index for index, text in enumerate(self.texts)}
        vectors = outputs[0].new_zeros(len(self.texts), outputs[0].shape[1])
        rows = [
            sent(torch.tensor([index_of[id(t)] for t in group]), vectors.device)
            for group, _ in passes
        ]
        for (_, weight), indices, output in zip(passes, rows, outputs, strict=True):
            if weight:
                vectors[indices] = output.detach()
        processes.add_up([vectors])
        return vectors, rows


def accumulate_gradients(
    runner: Runner,
    examples: list[Example],
    processes: Processes = ONE_PROCESS,
    loss_scale: float = 1,
) -> float:
    texts = _Texts.of(examples)
    passes = own_passes(runner, texts.texts, processes)
    seeds = torch.randint(2**62, (len(passes),)).tolist()
    # The last passes keep their graphs and run only once, as many as fit in one pass's memory.
    sizes = [runner.size_of(group) for group, _ in passes]
    fitting = (at for at in range(len(passes)) if sum(sizes[at:]) <= runner.tokens_per_pass)
    again = len(passes) - 1 if processes.sharded else next(fitting, len(passes) - 1)

    def run(index: int) -> torch.Tensor:
        torch.manual_seed(seeds[index])  # dropout must be the same the second time
        return runner(passes[index][0])

    def backward(index: int, output: torch.Tensor) -> None:
        if output.requires_grad:
            output.backward(gradients[rows[index]] * passes[index][1])

    outputs = []
    for index in range(again):
        with runner.pool.one_pass(), torch.no_grad():
            outputs.append(run(index))
    with runner.pool.one_pass():
        outputs += map(run, range(again, len(passes)))
        vectors, rows = texts.assembled(passes, outputs, processes)
        loss = texts.judged(vectors.requires_grad_(), slice(None))[0].mean()
        (gradients,) = torch.autograd.grad(loss * loss_scale, vectors)
        while len(outputs) > again:
            backward(len(outputs) - 1, outputs.pop())
    for index in range(again):
        with runner.pool.one_pass():
            backward(index, run(index))
    return float(loss.detach())


@torch.no_grad()
def score(
    task: Task,
    runner: Runner,
    examples: Examples,
    processes: Processes = ONE_PROCESS,
    *,
    shown: bool = True,
) -> Score:
    """All the examples are one step."""
    runner.model.eval()
    texts, outputs, outcomes = _Texts.of(examples), [], list[Outcome]()
    passes = own_passes(runner, texts.texts, processes)
    with progress_bar("eval", len(passes), shown=shown) as bar:
        for group, _ in passes:
            outputs.append(runner(group))
            bar.advance()
    vectors, _ = texts.assembled(passes, outputs, processes)
    for start in range(0, len(examples), _ANCHORS_AT_ONCE):
        losses, nearest = texts.judged(vectors, slice(start, start + _ANCHORS_AT_ONCE))
        for loss, candidate in zip(losses.tolist(), nearest.tolist(), strict=True):
            outcomes.append(Outcome((len(outcomes), 1), texts.places[candidate], loss))
    loss = sum(outcome.loss for outcome in outcomes) / len(outcomes)
    return Score(loss, len(outcomes), task.metrics(outcomes, examples), outcomes)


class Contrastive(Objective):
    name, task = "supervised", None
    losses_compare = False  # a step has fewer candidates
    accumulate_gradients, score = staticmethod(accumulate_gradients), staticmethod(score)


OBJECTIVE = Contrastive
