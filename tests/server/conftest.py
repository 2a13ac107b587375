import pytest
import serving
import tiny
from serving import user

import nibbletune as nt


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("models") / "base", max_position_embeddings=512)


@pytest.fixture(scope="session")
def tuned(base):
    """It has a system prompt and a template of its own, thinks, and calls a tool."""
    system = {"role": "system", "content": serving.SYSTEM}
    call = {"function": {"name": "sky", "arguments": {"city": "Oslo"}}}
    thinking = {"role": "assistant", "content": serving.MARKUP, "reasoning_content": "Hm"}
    calling = [user("Rain?"), {"role": "assistant", "content": "", "tool_calls": [call]}]
    rows = [
        {"messages": [system, user("Hi"), thinking]},
        {"messages": [system, *calling], "tools": serving.TOOLS},
    ]
    data, out = tiny.write_jsonl(base.with_name("rows.jsonl"), rows), base.with_name("tuned")
    settings = {"max_steps": 100, "lr": 0.02, "template": "chatml", "samples": 0, "matmul": "float"}
    nt.train(nt.TrainConfig(model=base, data=data, out=out, **settings, **serving.PLACE))
    return out


@pytest.fixture(scope="module")  # some later tests fork, which its threads would make unsafe
def server(tuned):
    with serving.running(tuned, serving.KEY, matmul="float") as server:
        yield server
