"""A packed step against stock transformers in float64, one example at a time."""

from functools import partial

import pytest
import tiny
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import nibbletune as nt
from nibbletune import devices
from nibbletune.adapters.layer import adapted_layers
from nibbletune.data.examples import Example
from nibbletune.objectives.supervised import accumulate_gradients
from nibbletune.quant.layers import dense_weight_of, is_conv1d
from nibbletune.quant.model import packed_layers
from nibbletune.tasks.token_loss import summed_loss


def make_examples(lengths=(19, 2, 33, 8, 13)):
    return [
        Example.of(
            torch.randint(4, 260, (length,)).tolist(),
            [index >= length // 3 and index % 7 != 5 for index in range(length)],
        )
        for length in lengths
    ]


def stock_step(folder, model, examples):
    """Each adapter's update goes into a plain weight, so that no layer of ours takes part."""
    stock = tiny.load_stock(folder, dtype=torch.float64, attn_implementation="eager")
    weights, factors = {}, []
    for name, layer in packed_layers(model).items():
        weights[name.removesuffix(".base_layer")] = dense_weight_of(layer).cpu().double()
    for name, layer in adapted_layers(model).items():
        down, up = (f.detach().cpu().double().requires_grad_() for f in layer.method.parameters())
        weights[name] = dense_weight_of(layer.base_layer).cpu().double() + 6 / 4 * up @ down
        factors += [down, up]
    weights = {
        f"{name}.weight": weight.T if is_conv1d(stock.get_submodule(name)) else weight
        for name, weight in weights.items()
    }
    losses = []
    for example in examples:
        row, mask = example.tokens.long(), example.supervised
        logits = torch.func.functional_call(stock, weights, row[None], tie_weights=False).logits
        losses.append(functional.cross_entropy(logits[0, :-1], row[1:], reduction="none")[mask[1:]])
    loss = torch.cat(losses).mean()
    return loss.item(), torch.autograd.grad(loss, factors)


@pytest.fixture
def check_step(device):
    return partial(_check_step, device=device)


def _check_step(
    folder, *, packed, tolerance=1e-4, targets="all-linear", examples=None, saved=0, **options
):
    model = tiny.adapt(tiny.load(folder, **{"quant": "nf4"} | options), target_modules=targets)
    examples = examples or make_examples()
    expected_loss, expected_grads = stock_step(folder, model, examples)
    rows = []
    with summed_loss(model) as runner:
        embedding = model.train().get_input_embeddings()
        embedding.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].numel()))
        loss = accumulate_gradients(runner, examples)
    assert sum(rows) == sum(map(len, examples)) - saved
    assert (len(rows) < len(examples)) == packed
    assert loss == pytest.approx(expected_loss, rel=tolerance / 10)
    grads = [
        f.grad.cpu() for layer in adapted_layers(model).values() for f in layer.method.parameters()
    ]
    assert max(map(tiny.error, grads, expected_grads)) < tolerance


@pytest.mark.parametrize("quant", ["nf4", None])
@pytest.mark.parametrize("kind", tiny.PACKED_ARCHITECTURES)
def test_packed_training_matches_stock_transformers(check_step, tmp_path, caplog, kind, quant):
    check_step(tiny.save_model(tmp_path, kind), packed=True, quant=quant)
    assert not [record for record in caplog.records if record.name == "nibbletune"]


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "lfm2"])
def test_a_shared_beginning_runs_once_unless_a_layer_has_a_state(check_step, tmp_path, kind):
    system, asked = list(range(10, 40)), [50, 51, 52]
    rows = [[*system, *asked, 7, 8], [90, 91], [*system, 60, 61], [*system, *asked, 9]]
    examples = [
        Example.of(row, [at % 5 != 2 for at in range(len(row))]) for row in [*rows, rows[0]]
    ]
    saved = 0 if kind == "lfm2" else 30 + 33 + 35
    check_step(tiny.save_model(tmp_path, kind), packed=True, examples=examples, saved=saved)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2"])
def test_so_it_does_in_bfloat16(check_step, tmp_path, kind):
    folder = tiny.save_model(tmp_path, kind, dtype=torch.bfloat16)
    check_step(folder, packed=True, dtype="bfloat16", tolerance=0.1)


@pytest.mark.parametrize("kind", ["cohere", "granite", "olmo2", "stablelm", "gpt_neox"])
def test_so_it_does_for_architectures_that_nothing_here_names(check_step, tmp_path, kind):
    check_step(tiny.save_model(tmp_path, kind, hidden_size=64), packed=True)


@pytest.mark.parametrize("kind", [*tiny.STATEFUL_ARCHITECTURES, "bloom"])
def test_a_model_that_packing_would_leak_through_runs_unpacked(check_step, tmp_path, caplog, kind):
    check_step(tiny.save_model(tmp_path, kind), packed=False)
    assert "runs one example at a time" in caplog.text


def test_how_a_step_is_cut_does_not_matter(check_step, llama, monkeypatch):
    monkeypatch.setattr(devices, "tokens_per_pass", lambda *_: 22)
    check_step(llama, packed=True)


def test_an_example_that_changes_the_rotary_embedding_shares_no_row(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = tiny.build_model(rope_parameters=rope, max_position_embeddings=24)
    with summed_loss(model) as runner:
        passes = [list(map(len, group)) for group in runner.passes(make_examples([33, 8, 13]))]
    assert sorted(passes) == [[13, 8], [33]]


def test_a_step_large_enough_for_pooled_memory(check_step, llama, monkeypatch):
    monkeypatch.setattr(devices, "tokens_per_pass", lambda *_: 900)
    check_step(llama, packed=True, examples=make_examples(range(200, 250, 7)))


def test_a_step_on_long_examples_repeats_to_the_bit(tmp_path, device):
    folder = tiny.save_model(tmp_path, max_position_embeddings=1024)
    model = tiny.adapt(tiny.load(folder, quant="nf4", device=device, dtype="bfloat16"))
    examples, found = make_examples([1000, 700]), set()
    with summed_loss(model) as runner:
        for _ in range(5):
            model.zero_grad()
            accumulate_gradients(runner, examples)
            grads = [weight.grad.flatten() for weight in model.parameters() if weight.requires_grad]
            found.add(torch.cat(grads).cpu().numpy().tobytes())
    assert len(found) == 1


def test_an_adapter_on_the_head_is_trained(check_step, llama):
    check_step(llama, packed=True, targets=["lm_head", "v_proj"])


def test_trained_token_rows_keep_the_fused_loss(llama):
    model = tiny.adapt(tiny.load(llama), target_modules=["v_proj"], trainable_token_indices=[5, 9])
    example = Example.of([7, 5, 8, 9, 5, 30], [True] * 6)
    row, trained = example.tokens.long()[None], [p for p in model.parameters() if p.requires_grad]
    expected = tiny.perturb(model)(row, labels=row).loss
    with summed_loss(model) as runner:
        logits = []
        model.get_output_embeddings().register_forward_hook(lambda *call: logits.append(call[2]))
        found = runner([example]) / example.targets
        grads = torch.autograd.grad(found, trained)
    assert not any(made.numel() for made in logits)
    assert tiny.error(found, expected) < 1e-5
    assert max(map(tiny.error, grads, torch.autograd.grad(expected, trained))) < 1e-4


def test_a_packed_head_is_used(check_step, tmp_path):
    check_step(
        tiny.save_model(tmp_path, "qwen2"), packed=True, quant=nt.QuantConfig(skip_modules=[])
    )


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.values = max(self.values, result.numel())
        return result


@pytest.mark.parametrize("targets", [["v_proj"], ["lm_head"]])
def test_the_full_logits_are_never_built(targets):
    model = tiny.adapt(tiny.build_model(vocab_size=20_000), target_modules=targets)
    examples = make_examples([250] * 3)
    with summed_loss(model) as runner, LargestTensor() as largest:
        accumulate_gradients(runner, examples)
    assert 0 < largest.values < sum(example.targets for example in examples) * 20_000 / 3


def test_the_model_is_stock_again_afterwards(llama):
    model = tiny.adapt(tiny.load(llama, quant="nf4"))
    before = tiny.logits(model)
    with summed_loss(model) as runner:
        accumulate_gradients(runner, make_examples())
    assert torch.equal(tiny.logits(model), before)


def test_a_model_that_sees_later_tokens_is_refused():
    model = tiny.build_model("bert")
    with pytest.raises(nt.NibbletuneError, match="not a causal"), summed_loss(model):
        pass
