import functools
import json
import os
import re
import sys

# Both are read on import, before pytest has parsed its options. Its workers inherit them.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.setdefault(
    "TRITON_INTERPRET", "0" if re.search("--device.(?!cpu)", " ".join(sys.argv)) else "1"
)
os.environ["NIBBLETUNE_CACHE_SIZE"] = "0"  # the tests of the cache give it a folder of their own

import hypothesis
import pytest
import tiny
import torch

import nibbletune as nt
from nibbletune import cli

if sys.platform == "win32":  # tests write over files that they have loaded, so those are not mapped
    import safetensors.torch

    import nibbletune.jobs.train.job  # first, so that the package keeps the real function

    safetensors.torch.load_file = functools.partial(safetensors.torch.load_file, backend="pread")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="runs kernels and training there too")


def pytest_configure(config):
    if config.getoption("device") != "mps":  # or a timing would decide where `auto` runs on a Mac
        torch.mps.is_available = lambda: False


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("device")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A float32 model folder, with a chat template. Shared, so never written to."""
    return tiny.save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("gpt2"), "gpt2", template=None)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    rows = [{"prompt": "q" * n + "?", "completion": "yes" + "!" * (n % 3)} for n in range(1, 11)]
    return tiny.write_jsonl(tmp_path_factory.mktemp("data") / "rows.jsonl", rows)


@pytest.fixture(scope="session")
def run(tmp_path_factory, llama, data, device):
    """A run that has learnt to answer "yes". Shared, so never written to."""
    out = tmp_path_factory.mktemp("run")
    settings = {"max_steps": 60, "lr": 0.02, "device": device, "dtype": "float32"}
    nt.train(nt.TrainConfig(model=llama, data=data, out=out, **settings))
    return out


@pytest.fixture
def call(capsys):
    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            cli.main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def result(call):
    def result(*arguments):
        status, stdout, stderr = call(*arguments, "--json")
        assert status == 0, stderr
        return json.loads(stdout)

    return result
