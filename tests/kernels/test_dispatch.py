import platform
import shutil

import pytest
import torch

import nibbletune as nt
from nibbletune.kernels import abi, backend_for, dispatch, openmp


@pytest.fixture(autouse=True)
def _choose_afresh():
    dispatch.cpu_backend.cache_clear()
    yield
    dispatch.cpu_backend.cache_clear()


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("c++"), reason="no kernels are built"
)
def test_the_default_is_the_best_instruction_set_that_torch_sees(monkeypatch):
    monkeypatch.delenv(dispatch.BACKEND_VARIABLE, raising=False)
    by_torch = torch.backends.cpu.get_cpu_capability().lower().replace("default", "reference")
    allowed = {"avx2": ["avx2", "avxvnni"], "avx512": ["avx512"]}.get(by_torch, [by_torch])
    if torch.cpu._is_avx512_bf16_supported():
        allowed = ["avx512bf16", "amx"]
    elif by_torch == "avx512" and torch.cpu._is_vnni_supported():
        allowed = ["avx512vnni"]
    assert backend_for(torch.empty(0)).name in allowed


@pytest.mark.skipif(
    platform.machine() not in ("aarch64", "arm64") or not shutil.which("c++"),
    reason="no Arm kernels are built",
)
def test_the_default_on_arm_is_neon(monkeypatch):
    monkeypatch.delenv(dispatch.BACKEND_VARIABLE, raising=False)
    assert backend_for(torch.empty(0)).name in ("neon", "neondot", "neonbf16")


@pytest.mark.parametrize("name", ["reference", *dispatch.native_libraries()])
def test_the_variable_picks_a_backend(monkeypatch, name):
    monkeypatch.setenv(dispatch.BACKEND_VARIABLE, name)
    assert backend_for(torch.empty(0)).name == name
    assert backend_for(torch.empty(0, device="meta")).name == "reference"


def test_a_backend_that_cannot_run_is_an_error(monkeypatch):
    monkeypatch.setenv(dispatch.BACKEND_VARIABLE, "sse")
    with pytest.raises(nt.NibbletuneError, match=r"sse cannot run here.*reference"):
        backend_for(torch.empty(0))


def test_with_no_compiler_the_reference_says_so_once(monkeypatch, caplog):
    monkeypatch.delenv(dispatch.BACKEND_VARIABLE, raising=False)
    monkeypatch.setattr(abi, "library_path", lambda name: None)
    assert {backend_for(torch.empty(0)).name for _ in range(3)} == {"reference"}
    assert caplog.text.count("without a C++ compiler") == 1


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="this torch has no OpenMP")
def test_torchs_threads_are_found():
    assert openmp.fork_join()
