"""Choosing the device and the compute dtype, and memory figures."""

import ctypes
import os
import platform
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from nibbletune import kernels, user_cache
from nibbletune.errors import NibbletuneError, log
from nibbletune.kernels import timing
from nibbletune.settings import known_dtype

CPU = torch.device("cpu")
_APPLE_GPU = torch.device("mps")

_CGROUP_FILES = {  # version 2 names no controller
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def choose_device(requested: str | torch.device = "auto") -> torch.device:
    kinds = [kind for kind in ("cuda", "xpu", "mps") if getattr(torch, kind).is_available()]
    if requested == "auto":
        if kinds == ["mps"]:  # which a launcher's processes cannot share
            return CPU if int(os.environ.get("WORLD_SIZE", 1)) > 1 else _faster_on_a_mac()
        return torch.device(kinds[0]) if kinds else CPU
    choices = ", ".join(["auto", "cpu", *kinds])
    try:
        device = torch.device(requested)
    except RuntimeError as error:
        raise NibbletuneError(f"Unknown device '{requested}'. Choose from: {choices}.") from error
    if device.type not in ("cpu", *kinds):
        raise NibbletuneError(f"This machine has no '{device}' device. Choose from: {choices}.")
    return device


@cache
def _faster_on_a_mac() -> torch.device:
    """The CPU has our kernels and the GPU only the reference, so either may be the faster.

    The timing is kept, since a close one could come out otherwise when a run is resumed.
    """
    backend = kernels.backend_for(torch.empty(0, device=CPU)).name
    machine = f"{backend}-{os.cpu_count()}-cores-{psutil.virtual_memory().total >> 30}-gib"
    file = user_cache.folder() / f"gpu-speed-{machine}.txt"
    try:
        gain = float(file.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        try:
            gain = _tokens_per_second(_APPLE_GPU) / _tokens_per_second(CPU)
        except RuntimeError as error:  # a virtual Mac lists a GPU that it cannot use
            log.warning(f"Using the CPU, since Apple's GPU failed in a short timing: {error}")
            return CPU
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{gain}\n", encoding="utf-8")
        except OSError as error:
            log.warning(f"The timing cannot be kept in {file}: {error.strerror}.")
    log.warning(
        f"Using Apple's GPU, which was {gain:.1f} times as fast as the CPU in a short timing. "
        "--device cpu chooses the CPU."
        if gain > 1
        else f"Using the CPU, which was {1 / gain:.1f} times as fast as Apple's GPU in a short "
        "timing. --device mps chooses the GPU."
    )
    return _APPLE_GPU if gain > 1 else CPU


def _tokens_per_second(device: torch.device) -> float:
    dtype = choose_dtype("auto", device)
    return timing.tokens_per_second(device, dtype, tokens_per_pass(dtype, device))


def parse_dtype(dtype: str | torch.dtype) -> torch.dtype:
    if isinstance(dtype, torch.dtype):
        return dtype
    parsed: torch.dtype = getattr(torch, known_dtype(dtype))
    return parsed


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def choose_dtype(requested: str | torch.dtype, device: torch.device) -> torch.dtype:
    """bfloat16 only where the hardware multiplies it: emulated, it is many times slower."""
    if requested != "auto":
        return parse_dtype(requested)
    if device.type == "cpu":
        native = kernels.cpu_multiplies_bfloat16()
    elif device.type == "mps":
        native = torch.backends.mps.is_macos_or_newer(14, 0)
    else:
        native = getattr(torch, device.type).is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    return torch.bfloat16 if native else torch.float32


def tokens_per_pass(dtype: torch.dtype, device: torch.device) -> int:
    """Enough to pay for unpacking each weight. On a CPU, twice as many are only about 4% faster."""
    return (8192 if has_own_memory(device) else 2304) // dtype.itemsize


def has_own_memory(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu")


def present() -> dict[str, str]:
    """Each device of this machine, and what it is."""
    found = {"cpu": f"{platform.machine()}, {torch.get_num_threads()} threads"}
    for kind in ("cuda", "xpu"):
        for index in range(getattr(torch, kind).device_count()):
            card = getattr(torch, kind).get_device_properties(index)
            found[f"{kind}:{index}"] = f"{card.name}, {card.total_memory / 1e9:.0f} GB"
    return found | ({"mps": "Apple GPU"} if torch.mps.is_available() else {})


def for_decompositions(device: torch.device) -> torch.device:
    """Where to run QR, SVD and inverses of tensors on `device`. Not every device has them."""
    return device if device.type == "cuda" else CPU


def release_freed_memory() -> None:
    """glibc keeps what is freed between lasting objects: over a gigabyte, after loading 7B."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def memory_in_use(device: torch.device) -> int:
    if has_own_memory(device):
        return int(getattr(torch, device.type).memory_reserved(device))
    if device.type == "mps":  # Metal's buffers are not part of the resident set
        return torch.mps.driver_allocated_memory()
    return int(psutil.Process().memory_info().rss)


def memory_limit(device: torch.device) -> int:
    """The most that this process can have: what it has, and what is free."""
    if has_own_memory(device):
        free = getattr(torch, device.type).mem_get_info(device)[0]
    else:
        free = min(psutil.virtual_memory().available, *_room_in_containers(Path("/")), sys.maxsize)
    limit = memory_in_use(device) + int(free)
    # Apple's GPU shares the memory, but Metal gives it only a part.
    return min(limit, torch.mps.recommended_max_memory()) if device.type == "mps" else limit


def _room_in_containers(root: Path) -> list[int]:
    """Under each Linux control group that holds this process. Its file cache is room too."""
    rooms: list[int] = []
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers not in _CGROUP_FILES:
            continue
        limit_file, usage_file, prefix = _CGROUP_FILES[controllers]
        group = Path(name.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / p for p in (group, *group.parents)):
            # There may be no such group here, or no limit.
            with suppress(OSError, KeyError, ValueError):
                limit, used = (
                    int((folder / file).read_text()) for file in (limit_file, usage_file)
                )
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cache = sum(int(stat[f"{prefix}{kind}_file"]) for kind in ("active", "inactive"))
                rooms.append(limit - used + cache)
    return rooms


def peak_memory_mb(device: torch.device) -> float:
    """Peak allocation on a GPU; otherwise this process's peak resident set."""
    if has_own_memory(device):
        return float(getattr(torch, device.type).max_memory_allocated(device)) / 2**20
    if device.type == "mps":  # torch keeps no peak there, but holds on to what it has had
        return memory_in_use(device) / 2**20
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 2**20
    if sys.platform == "linux":
        # getrusage would count the process that started this one.
        status = Path("/proc/self/status").read_text(encoding="utf-8", errors="replace")
        return int(status.partition("VmHWM:")[2].split()[0]) / 2**10
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
