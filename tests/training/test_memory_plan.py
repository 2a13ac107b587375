import weakref

import pytest
import tiny
import torch

import nibbletune as nt
from nibbletune import devices
from nibbletune.data.examples import Example
from nibbletune.hf.recomputation import recomputing
from nibbletune.jobs.train import model as work
from nibbletune.tasks.token_loss import summed_loss
from nibbletune.training.memory import Needs

ADAPTER = "adapter_model.safetensors"
NEEDS = Needs(fixed=4e9, layers=32, kept=2e5, boundary=2e4, longest=300, largest_step=4000)
SIZES = [1024, 512, 256, 128]


@pytest.fixture
def planned(monkeypatch):
    """Makes the planner choose this."""

    def planned(tokens, recomputed):
        def best_plan(needs, limit, sizes):
            return needs.plan(tokens if tokens in sizes else sizes[0], recomputed)

        monkeypatch.setattr(Needs, "best_plan", best_plan)

    return planned


def test_passes_shrink_before_layers_are_recomputed_and_the_plan_fits():
    plans = [NEEDS.best_plan(int(gb * 1e9), SIZES) for gb in (12, 8, 5.5, 4.7)]
    assert [(plan.tokens_per_pass, plan.recomputed > 0) for plan in plans] == [
        (1024, False),
        (512, False),
        (256, True),
        (256, True),
    ]
    assert all(plan.peak <= gb * 1e9 for plan, gb in zip(plans, (12, 8, 5.5, 4.7), strict=True))
    assert NEEDS.plan(256, plans[2].recomputed - 1).peak > 5.5e9


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dropout": 0.3},
        {"method": "dora"},
        {"method": "boft", "oft_block_size": 4, "dropout": 0.2},
    ],
)
def test_recomputing_changes_no_bit_of_the_result(train, planned, tmp_path, settings):
    for recomputed in (0, 1, 2):
        planned(576, recomputed)
        train(str(recomputed), lr=0.01, max_steps=3, **settings)
    assert len({(tmp_path / str(count) / ADAPTER).read_bytes() for count in (0, 1, 2)}) == 1


def test_a_recomputed_layer_keeps_nothing_but_its_input(llama, monkeypatch):
    model, made = tiny.adapt(tiny.load(llama, quant="nf4")), []
    for layer in model.model.layers:
        layer.mlp.gate_proj.register_forward_hook(
            lambda _, inputs, output: made.append(weakref.ref(output.untyped_storage()))
        )
    with summed_loss(model) as runner, recomputing(model, 1):
        model.train()
        made.clear()
        loss = runner([Example.of([5] * 20, [True] * 20)])
        assert [storage() is not None for storage in made] == [False, True]
        loss.backward()
    assert len(made) == 3


def test_what_a_layer_keeps_is_estimated_from_its_shapes(llama):
    if nt.kernels.backend_for(torch.empty(0)).name == "reference":
        pytest.skip("the reference keeps more, which only the measurement shows")
    sizes = {"in_use": 0, "trainable": 0, "longest": 9, "largest_step": 9}
    estimate = Needs.estimate(tiny.build_model(), dtype=torch.float32, bits=4, **sizes)
    with summed_loss(tiny.adapt(tiny.load(llama, quant="nf4"))) as runner:
        measured = estimate.measured(runner, Example.of([5], [False]))
    assert measured.kept == pytest.approx(estimate.kept, rel=0.25)


def test_a_resumed_run_keeps_its_passes_whatever_memory_is_free(train, planned, tmp_path):
    planned(144, 0)
    train("unbroken", max_steps=4, save_every=2)
    (tmp_path / "run").mkdir()
    (tmp_path / "unbroken/checkpoints/step-000004").rename(tmp_path / "last")
    (tmp_path / "unbroken/checkpoints").rename(tmp_path / "run/checkpoints")
    planned(576, 1)
    train(max_steps=4, resume=True, max_memory="99GB")
    train("larger", max_steps=4)
    run, unbroken, larger = (
        (tmp_path / n / ADAPTER).read_bytes() for n in ("run", "unbroken", "larger")
    )
    assert run == unbroken != larger


def test_a_run_that_cannot_fit_is_refused_before_loading_with_what_would(
    train, tmp_path, monkeypatch
):
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
    base = tiny.save_model(tmp_path / "base")
    tiny.edit_json(
        base / "config.json", head_dim=128, num_attention_heads=32, num_key_value_heads=32, **sizes
    )
    monkeypatch.delattr(work, "load_source")
    monkeypatch.setattr(devices, "memory_in_use", lambda device: 0)
    with pytest.raises(nt.NibbletuneError, match=r"about 27\.\d+ GB.*--quant nf4.*--max-memory 27"):
        train(model=base, quant="none", max_memory=8, rank=1)


@pytest.mark.parametrize(
    ("given", "size"), [("6.5GB", 65e8), ("1 GiB", 2**30), (8, 8e9), ("900mb", 9e8)]
)
def test_a_size_is_read_with_its_unit(given, size):
    assert nt.TrainConfig(model="m", data="d", out="o", max_memory=given).max_memory == size


@pytest.mark.parametrize(
    ("groups", "folder", "files", "prefix"),
    [
        ("0::/a/b\n", "a", ("memory.max", "memory.current"), ""),
        (
            "3:cpu:/\n2:memory:/gone\n",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
            "total_",
        ),
    ],
)
def test_a_containers_limit_counts_and_its_file_cache_does_not(
    tmp_path, groups, folder, files, prefix
):
    cache = f"{prefix}active_file 20\n{prefix}inactive_file 300\n"
    written = {
        "proc/self/cgroup": groups,
        "sys/fs/cgroup/a/b/memory.max": "max\n",
        f"sys/fs/cgroup/{folder}/{files[0]}": "1000\n",
        f"sys/fs/cgroup/{folder}/{files[1]}": "900\n",
        f"sys/fs/cgroup/{folder}/memory.stat": cache,
    }
    for name, text in written.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert devices._room_in_containers(tmp_path) == [420]
