"""Models that hold no conversation."""

import openai
import pytest
import serving
import task_cases
import tiny
import torch
from serving import PLACE

import nibbletune as nt


def trained(case, folder):
    base, out = case.save(folder / "base"), folder / "run"
    data = tiny.write_jsonl(folder / "rows.jsonl", case.rows)
    settings = {"max_steps": 3, "lr": 0.01, "samples": 0, "task": case.task}
    nt.train(nt.TrainConfig(model=base, data=data, out=out, **settings, **PLACE))
    return out


def predicted(model, rows, folder, **options):
    data, out = tiny.write_jsonl(folder / "asked.jsonl", rows), folder / "out.jsonl"
    nt.predict(model, data, out, overwrite=True, **options, **PLACE)
    return task_cases.read_jsonl(out)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.exhaustive] * (name != "classify"))
        for name in task_cases.CASES
    ],
)
def test_predict_gives_the_rows_that_the_command_writes(name, tmp_path):
    case = task_cases.CASES[name]
    run = trained(case, tmp_path)
    with serving.running(run) as server:
        has_base = case.task in ("causal-lm", "seq2seq", "embed", "transcribe")
        assert server.models == ["run", "base"][: 1 + has_base]
        _, answer = server.ask("/predict", {"rows": case.questions, "max_new_tokens": 5})
        status, error = server.ask("/predict", [case.questions[0], {"other": 1}])
        assert status == 400 and error["message"].startswith("row 2: ")
        if case.task in ("causal-lm", "seq2seq"):
            first = case.questions[0]
            parts = [{"type": "image_url", "image_url": url} for url in first.get("images", ())]
            parts.append({"type": "text", "text": first["prompt"]})
            chat = server.chat([serving.user(parts)], max_tokens=5)
            assert chat.choices[0].message.content == answer["rows"][0]["prediction"]
        else:
            with pytest.raises(openai.BadRequestError, match="Ask it at /predict"):
                server.chat("Hi")
    expected = predicted(run, case.questions, tmp_path, max_new_tokens=5)
    for found, row in zip(answer["rows"], expected, strict=True):
        assert found == {key: pytest.approx(value, abs=1e-4) for key, value in row.items()}


def test_embeddings_are_the_predictions_of_the_run_and_of_its_base(tmp_path):
    case = task_cases.Case(**vars(task_cases.CASES["embed"]) | {"save": task_cases.save_bert})
    run, texts = trained(case, tmp_path), [f"{'x' * (n * 7 % 11)} {n}" for n in range(40)]
    rows = [{"text": text} for text in texts]
    tuned, base = (
        torch.tensor([row["prediction"] for row in predicted(model, rows, tmp_path, **options)])
        for model, options in ((run, {}), (tmp_path / "base", {"quant": "nf4", "task": "embed"}))
    )
    assert tiny.error(tuned, base) > 0.01
    with serving.running(run) as server:
        for model, expected in (("run", tuned), ("base", base), ("run", tuned)):
            answer = server.client.embeddings.create(
                model=model, input=texts, encoding_format="float"
            )
            assert tiny.error(torch.tensor([e.embedding for e in answer.data]), expected) < 1e-4
        assert answer.usage.prompt_tokens == sum(len(text) + 2 for text in texts)
        # Left to itself, the client asks for base64, which its own type does not allow.
        lenient = openai.OpenAI(base_url=server.client.base_url, api_key="none")
        (one,) = lenient.embeddings.create(model="run", input=texts[3]).data
        assert tiny.error(torch.tensor(one.embedding), tuned[3]) < 1e-4
        for bad, code in (("x" * 99, "context_length_exceeded"), ("", "invalid_value")):
            status, error = server.ask("/v1/embeddings", {"input": ["a", bad]})
            assert (status, error["code"]) == (400, code) and "input.1" in error["message"]
