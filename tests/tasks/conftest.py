import pytest
import task_cases
import tiny

import nibbletune as nt


@pytest.hookimpl(tryfirst=True)  # before markers select
def pytest_collection_modifyitems(items):
    """`make test` takes one case of most tasks through the whole job."""
    seconds = ("classify by a decoder", "several labels", "regress by a decoder", "BART")
    seconds += ("classify images", "classify sounds", "transcribe", "regress", "tag")
    media = [name for name, case in task_cases.CASES.items() if case.has_media]
    for item in items:
        # test_media_families.py compares those.
        is_repeated = "stock_ones" in item.name and any(f"[{name}-" in item.name for name in media)
        if is_repeated or item.name in [f"test_the_whole_job[{case}]" for case in seconds]:
            item.add_marker("exhaustive")


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return task_cases.save_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def rows_file(tmp_path):
    return lambda rows, name="rows.jsonl": tiny.write_jsonl(tmp_path / name, rows)


@pytest.fixture
def trained(tmp_path, device):
    def trained(model, data, **settings):
        settings = {"max_steps": 4, "lr": 0.01, "samples": 0, "dtype": "float32"} | settings
        out = settings.pop("out", tmp_path / "run")
        nt.train(nt.TrainConfig(model=model, data=data, out=out, device=device, **settings))
        return out

    return trained


@pytest.fixture
def predicted(tmp_path):
    def predicted(model, data, **options):
        out = tmp_path / "predicted.jsonl"
        nt.predict(model, data, out, overwrite=True, device="cpu", dtype="float32", **options)
        return [row["prediction"] for row in task_cases.read_jsonl(out)]

    return predicted
