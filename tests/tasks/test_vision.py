"""Using a vision-language model. test_media_families.py compares each family with the stock one."""

import io
import json
import shutil

import media_files
import pytest
import real_templates
import serving
import tiny
import transformers
from media_files import inline, picture, png
from vision_models import ROWS, VISIONS

import nibbletune as nt
from nibbletune.data.columns import Columns
from nibbletune.decoding.stock import StockBatches
from nibbletune.hf.image_features import Features
from nibbletune.kernels import backend_for
from nibbletune.kernels.cpu import CpuKernels
from nibbletune.models.sources import resolve
from nibbletune.tasks.reader import Reader
from nibbletune.tasks.vision_lm import VisionLM

PLACE = {"device": "cpu", "dtype": "float32"}
SMOL = VISIONS["SmolVLM"]
RED, BLUE = (inline(png(picture(colour))) for colour in ("red", "blue"))


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    return SMOL.save(tmp_path_factory.mktemp("smol"))


@pytest.fixture(scope="module")
def colours(smol, tmp_path_factory):
    """A run that names an image's colour, and its data."""
    folder = tmp_path_factory.mktemp("colours")
    data, out = media_files.write_classes(folder / "data"), folder / "run"
    settings = {"max_steps": 60, "lr": 0.01, "prompt": "Colour?", "image_size": 28, "samples": 1}
    nt.train(nt.TrainConfig(model=smol, data=data, out=out, **settings, **PLACE))
    return out, data


def user(*parts):
    return {"role": "user", "content": [*parts, {"type": "text", "text": "Colour?"}]}


def test_every_spelling_gives_the_same_example(smol, tmp_path):
    picture("red").save(tmp_path / "a.png")
    answer = {"role": "assistant", "content": "red"}
    parts = [
        {"type": "image_url", "image_url": {"url": RED, "detail": "low"}},
        {"type": "image_url", "image_url": "a.png"},
        {"type": "input_image", "image_url": RED},
        *({"type": "image", key: "a.png"} for key in ("image", "path", "url")),
        {"type": "image", "base64": RED.partition(",")[2]},
    ]
    llava = [{"from": "human", "value": "<image>Colour?"}, {"from": "gpt", "value": "red"}]
    rows = [
        *({"messages": [user(part), answer]} for part in parts),
        {"messages": [user({"type": "image", "text": None}), answer], "images": ["a.png"]},
        {"messages": [user(), answer], "image": "a.png"},
        {"conversations": llava, "image": "a.png"},
        {"question": "Colour?", "answer": "red", "file_name": "a.png"},
        {"caption": "red", "image": "a.png"},
        {"captions": ["red", "a colour"], "image": "a.png"},
        {"text": "red", "images": '["a.png"]'},
    ]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    shown = nt.preview(smol, data, rows=99, prompt="Colour?", image_size=28)
    image = "<fake_token_around_image><global-img><image><fake_token_around_image>"
    text = f"<|im_start|>user\n{image}Colour?<|im_end|>\n<|im_start|>assistant\nred<|im_end|>"
    assert [(each.text, each.supervised) for each in shown] == [(text, "red<|im_end|>")] * len(rows)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"messages": [user({"type": "image"}), {"role": "assistant", "content": "a"}]},
            "place for 1",
        ),
        (
            {"prompt": "<image><image>", "completion": "a", "image": RED},
            "place for 2 images, and 1",
        ),
        ({"prompt": "a", "completion": "<image>", "image": RED}, "where there is no image"),
        ({"prompt": "a", "completion": "a", "images": [RED] * 65}, "limit of 64 images"),
        ({"prompt": "a", "completion": "a", "image": "http://a/b.png"}, "--media-column none"),
        (
            {"messages": [user(), user({"type": "image", "url": RED}) | {"role": "gpt"}]},
            "an answer",
        ),
    ],
)
def test_rows_that_are_refused(smol, rows_file, row, message):
    with pytest.raises(nt.NibbletuneError, match=f"line 1: .*{message}"):
        nt.preview(smol, rows_file([row]))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("SmolVLM", "smolvlm"),
        ("Qwen3-VL", "qwen3_vl"),
        ("Qwen3.5", "qwen3_5_nothink"),
        ("Qwen3.5", "qwen3_5_think"),
        ("Gemma 3", "gemma3"),
        ("Gemma 4", "gemma4"),
        ("Mistral 3", "mistral_medium_3_5"),
        ("LLaVA", "llava_next"),
    ],
)
def test_a_real_template_places_each_image(name, template, rows_file, tmp_path):
    """The last answer follows the very tokens that stock transformers would ask with."""
    base = VISIONS[name].save(tmp_path / "base")
    shutil.copyfile(real_templates.FOLDER / f"{template}.jinja", base / "chat_template.jinja")
    after = {"role": "user", "content": [{"type": "text", "text": "And "}, {"type": "image"}]}
    first = {"role": "assistant", "content": [{"type": "text", "text": "red"}]}
    system = {"role": "system", "content": "Look."}
    if name in ("SmolVLM", "LLaVA"):  # their templates take only parts
        system["content"] = [{"type": "text", "text": "Look."}]
    turns = [system, user({"type": "image"}), first, after]
    row = {"messages": [*turns, {"role": "assistant", "content": "blue"}]}
    row["images"] = [each["image"] for each in media_files.PICTURES[2:4]]
    reader = Reader.of(source := resolve(base), Columns(), None, VisionLM(source), None)
    examples = list(reader.read([rows_file([row])]).examples)
    asked = reader.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    pictures = list(map(media_files.picture_at, row["images"]))
    expected = VISIONS[name].stock_inputs(base, asked, pictures)["input_ids"][0].tolist()
    earlier, last = (each for example in examples for each in reader.task.exchanges(example))
    assert last.prompt == expected and len(last.extras["images"]) == 2
    assert "red" in reader.tokenizer.decode(earlier.answer)
    assert "blue" in reader.tokenizer.decode(last.answer)


def test_text_that_only_mentions_files_stays_text(smol, llama, rows_file, caplog):
    row = {"prompt": "a", "completion": "b"}
    (plain,) = nt.preview(smol, rows_file([row]))
    others = [{"file_name": "main.py"}, {"image": "ubuntu:22.04"}, {"img": "x" * 300}, {"photo": 1}]
    assert nt.preview(smol, rows_file([row | each for each in others]), rows=9) == [plain] * 4
    for names in (("a.png", "b"), ("b", "a.png")):
        picture("red").save(
            (data := rows_file([row | {"filename": n} for n in names])).with_name("a.png")
        )
        with pytest.raises(
            nt.NibbletuneError, match=r"line 2: .*(no file .*b|has 'b').*column none"
        ):
            nt.preview(smol, data)
    web = rows_file([row | {"image": "http://a/b.png"}])
    assert nt.preview(smol, web, media_column="none") == [plain] and "not used" not in caplog.text
    assert nt.preview(llama, web) and "are not used, only its text" in caplog.text


@pytest.mark.parametrize("objective", ["dpo", "grpo", "distill"])
def test_other_objectives_refuse_images(smol, rows_file, objective):
    row = {"prompt": "a", "image": RED}
    data = rows_file(
        [row | ({"chosen": "b", "rejected": "c"} if objective == "dpo" else {"completion": "b"})]
    )
    with pytest.raises(nt.NibbletuneError, match="only 'supervised' training takes any"):
        nt.preview(smol, data, objective=objective)
    assert nt.preview(smol, data, objective=objective, media_column="none")


def test_a_run_of_a_release_without_images_still_reads_none(smol, trained, rows_file):
    web = rows_file([{"prompt": "a", "completion": "b", "image": "http://a/b.png"}])
    run = trained(smol, web, media_column="none", max_steps=1)
    record = json.loads((run / "nibbletune.json").read_text())
    del record["settings"]["media_column"], record["prompting"]["columns"]
    (run / "nibbletune.json").write_text(json.dumps(record))
    assert nt.evaluate(run, web, base=False).examples == 1
    assert trained(smol, web, max_steps=1, resume=True) == run


def test_max_length_counts_the_text_and_never_cuts_an_image(smol, rows_file):
    turns = [user({"type": "image", "url": RED}), {"role": "assistant", "content": "red"}]
    (whole,) = nt.preview(smol, rows_file([{"messages": turns}]), max_length=33)
    assert whole.tokens > 55 and whole.supervised == "red<|im_end|>"
    long = [turns[0], {"role": "assistant", "content": "x" * 70}, *turns]
    assert nt.preview(
        smol, rows_file([{"messages": long}, {"messages": turns}]), max_length=33
    ) == [whole]


def test_a_frozen_tower_sees_each_image_once(smol, trained, rows_file, monkeypatch):
    seen, encode = [], Features.of
    monkeypatch.setattr(Features, "of", lambda *given: seen.append(1) or encode(*given))
    trained(smol, rows_file(ROWS), max_steps=None, epochs=3, matmul="float")
    assert len(seen) == len({image for row in ROWS for image in row["images"]}) == 7


def test_it_is_asked_as_it_was_taught(colours, predicted, result, tmp_path, monkeypatch):
    run, data = colours
    assert "data:image/jpeg" in (run / "report.html").read_text()
    if isinstance(backend_for(tiny.tokens()), CpuKernels):  # whose own decoder takes images
        monkeypatch.delattr(StockBatches, "write")
    assert predicted(run, data) == [name for name in sorted(media_files.COLOURS) for _ in "12"]
    scored = nt.evaluate(run, data, generate=True, max_new_tokens=8, **PLACE)
    assert (scored.exact_match, scored.base["exact_match"]) == (1, 0)
    flags = ["--image", data / "green" / "1.png", "--dtype", "float32"]
    assert result("generate", run, *flags)["text"] == "green"
    assert nt.generate(run, "Colour?", images=picture("red"), **PLACE).text == "red"
    assert nt.generate(run, [user({"type": "image", "url": BLUE})], **PLACE).text == "blue"

    nt.merge(run, merged := tmp_path / "merged", dtype="float32")
    rows = [{"images": [image], "prompt": "Colour?"} for image in (RED, BLUE)]
    assert SMOL.answers(merged, rows) == ["red", "blue"] and predicted(merged, data)[2] == "green"
    assert (
        transformers.AutoProcessor.from_pretrained(merged).image_processor.size.longest_edge == 28
    )
    with pytest.raises(nt.NibbletuneError, match="calibrates on text"):
        nt.merge(run, tmp_path / "packed", quant="nf4")


@pytest.mark.parametrize("name", ["Qwen3.5", pytest.param("LLaVA", marks=pytest.mark.exhaustive)])
def test_a_chat_takes_a_picture_after_it_has_begun(name, result, tmp_path, monkeypatch):
    base = VISIONS[name].save(tmp_path / "base")
    picture("red").save(file := tmp_path / "my photo.png")
    monkeypatch.setattr("sys.stdin", io.StringIO(f"Hi\n/clear\n/image '{file}'\nColour?\n"))
    found = result("chat", base, "--max-new-tokens", 6, "--dtype", "float32")
    assert [found["text"]] == VISIONS[name].answers(base, [{"images": [RED], "prompt": "Colour?"}])
    assert found["messages"][0]["content"][0] == {"type": "image", "path": str(file)}


def test_the_server_takes_inline_images_and_no_files(colours):
    run, data = colours
    large = inline(png(picture("green", (1100, 1100))))
    with serving.running(run) as server:
        for address, colour in ((RED, "red"), (BLUE, "blue"), (large, "green"), (RED, "red")):
            reply = server.chat([user({"type": "image_url", "image_url": {"url": address}})])
            assert reply.choices[0].message.content == colour
        assert len(large) > 2 * 2**20
        assert (
            server.ask("/predict", {"rows": [{"image": BLUE}]})[1]["rows"][0]["prediction"]
            == "blue"
        )
        for address, message in (
            (str(data / "red" / "0.png"), "must be inline"),
            (f"{server.url}/health", "must be inline"),
            (inline(b"no"), "is no image"),
        ):
            messages = [user({"type": "image_url", "image_url": {"url": address}})]
            for path, body in (
                ("/v1/chat/completions", {"model": server.models[0], "messages": messages}),
                ("/predict", {"rows": [{"image": address}]}),
                ("/predict", {"rows": [{"image": {"path": address}}]}),
            ):
                status, error = server.ask(path, body)
                assert status == 400 and message in error["message"], json.dumps(error)


def test_a_model_of_text_refuses_pictures(llama):
    with pytest.raises(nt.NibbletuneError, match="takes no images"):
        nt.generate(llama, "a", images=[picture("red")])
    with pytest.raises(nt.NibbletuneError, match="--image-size is not for"):
        nt.generate(llama, "a", image_size=64)
