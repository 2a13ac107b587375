"""A simulated Mac: choosing between its CPU and its GPU, and Metal's share of the memory."""

import os
import sys
from types import SimpleNamespace

import elsewhere
import psutil
import pytest
import tiny
import torch

import nibbletune as nt
from nibbletune import devices
from nibbletune.formats import atomic
from nibbletune.kernels import timing
from nibbletune.training.placement import Placement

GB = 10**9
GPU = torch.device("mps")


@pytest.fixture
def mac(monkeypatch, tmp_path):
    """Its speeds can be set, and it lists what was timed."""
    mac = SimpleNamespace(speeds={"cpu": 100, "mps": 300}, timed=[], cache=tmp_path / "cache")

    def tokens_per_second(device, dtype, tokens):
        mac.timed.append(device.type)
        if isinstance(speed := mac.speeds[device.type], Exception):
            raise speed
        return speed

    for kind in ("cuda", "xpu", "mps"):
        monkeypatch.setattr(getattr(torch, kind), "is_available", lambda kind=kind: kind == "mps")
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *version: True)
    monkeypatch.setattr(timing, "tokens_per_second", tokens_per_second)
    monkeypatch.setenv("NIBBLETUNE_CACHE", str(mac.cache))
    yield mac
    devices._faster_on_a_mac.cache_clear()


def in_a_new_command(requested="auto"):
    devices._faster_on_a_mac.cache_clear()
    return devices.choose_device(requested).type


@pytest.mark.parametrize(
    ("gpu_speed", "chosen", "note"),
    [
        (300, "mps", "Apple's GPU, which was 3.0 times as fast as the CPU in a short timing"),
        (50, "cpu", "the CPU, which was 2.0 times as fast as Apple's GPU in a short timing"),
    ],
)
def test_the_faster_is_chosen_and_announced_once(mac, caplog, gpu_speed, chosen, note):
    mac.speeds["mps"] = gpu_speed
    assert {in_a_new_command(), devices.choose_device().type} == {chosen}
    assert caplog.text.count(note) == 1
    assert f"--device {'cpu' if chosen == 'mps' else 'mps'} chooses" in caplog.text


def test_later_commands_choose_the_same_until_the_timing_is_removed_or_damaged(mac, caplog):
    assert in_a_new_command() == "mps"
    mac.speeds["mps"] = 50
    assert in_a_new_command() == "mps"
    assert (len(mac.timed), caplog.text.count("Using Apple's GPU")) == (2, 2)
    (kept,) = mac.cache.iterdir()
    kept.write_bytes(b"")
    assert in_a_new_command() == "cpu"


def test_a_timing_that_came_from_another_mac_is_not_used(mac, monkeypatch):
    assert in_a_new_command() == "mps"
    mac.speeds["cpu"] = 1000
    monkeypatch.setattr(os, "cpu_count", lambda: 999)
    assert in_a_new_command() == "cpu"


def test_a_named_device_or_a_launcher_needs_no_timing(mac, monkeypatch):
    assert [in_a_new_command(name) for name in ("cpu", "mps")] == ["cpu", "mps"]
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert in_a_new_command() == "cpu"
    assert mac.timed == []


def test_a_gpu_that_fails_leaves_the_cpu_and_is_tried_again_next_time(mac, caplog):
    mac.speeds["mps"] = RuntimeError("MPS backend out of memory")
    assert in_a_new_command() == "cpu"
    assert "failed in a short timing: MPS backend out of memory" in caplog.text
    mac.speeds["mps"] = 300
    assert in_a_new_command() == "mps"


def test_a_cache_that_cannot_be_written_is_only_a_note(mac, caplog):
    mac.cache.write_bytes(b"a file")
    assert in_a_new_command() == "mps"
    assert "The timing cannot be kept" in caplog.text


def test_the_timing_leaves_the_seed_alone_and_waits_for_another_device(monkeypatch):
    monkeypatch.setattr(timing, "_WIDTH", 128)
    before = torch.get_rng_state()
    assert timing.tokens_per_second(devices.CPU, torch.float32, 16) > 0
    with elsewhere.switched_on() as log:
        assert timing.tokens_per_second(elsewhere.DEVICE, torch.bfloat16, 16) > 0
    assert torch.equal(torch.get_rng_state(), before)
    assert len(log.waits) >= 2 and torch.float64 not in log.dtypes


@pytest.fixture
def memory(monkeypatch):
    memory = SimpleNamespace(available=0, total=16 * GB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(devices, "_room_in_containers", lambda root: [])
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 1 * GB)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 10 * GB)
    return memory


@pytest.mark.parametrize(("free", "limit"), [(14, 10), (5, 6)])
def test_the_gpu_has_what_metal_allows_or_what_is_free(memory, free, limit):
    memory.available = free * GB
    assert (devices.memory_in_use(GPU), devices.memory_limit(GPU)) == (1 * GB, limit * GB)


@pytest.mark.parametrize(("free", "offers_the_cpu"), [(60, True), (12, False)])
def test_a_run_beyond_metals_limit_is_refused(
    mac, memory, data, tmp_path, monkeypatch, free, offers_the_cpu
):
    memory.available = free * GB
    monkeypatch.setattr(Placement, "backend", "reference")
    base = tiny.save_model(tmp_path / "base")
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
    heads = {"head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 32}
    tiny.edit_json(base / "config.json", **sizes | heads)
    config = nt.TrainConfig(model=base, data=data, out=tmp_path / "run", quant="none", device="mps")
    with pytest.raises(nt.NibbletuneError, match=r"comes to 10\.00 GB") as refusal:
        nt.train(config)
    assert ("--device cpu" in str(refusal.value)) == offers_the_cpu


def test_a_file_is_flushed_from_the_drives_cache_before_it_gets_its_name(tmp_path, monkeypatch):
    fcntl, named = pytest.importorskip("fcntl"), []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _, job: named.append((job, file.exists())))
    monkeypatch.setattr(sys, "platform", "darwin")
    with atomic.new_file(file := tmp_path / "answers") as written:
        written.write(b"yes")
    assert named == [(51, False)]
