"""Images and sounds, as people really save them."""

import io
import json
import shutil
import struct
import zlib

import datasets
import media_files
import media_models
import numpy as np
import peft
import pyarrow
import pytest
import soundfile
import tiny
import torch
import transformers
from media_files import RATE, picture, png, tone, wav
from PIL import Image
from pyarrow import parquet

import nibbletune as nt
from nibbletune.data.columns import Columns
from nibbletune.data.data_sets import DataSets
from nibbletune.data.media import Media
from nibbletune.data.media.pictures import read_picture
from nibbletune.data.media.sounds import read_sound, windows_of
from nibbletune.models.sources import resolve
from nibbletune.tasks.media import media_of
from nibbletune.tasks.reader import Reader
from nibbletune.tasks.table import choose_task


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return media_models.save_classifier("ViT", tmp_path_factory.mktemp("vit"))


@pytest.fixture(scope="module")
def wav2vec2(tmp_path_factory):
    return media_models.save_classifier("wav2vec2", tmp_path_factory.mktemp("wav2vec2"))


def read(model, data, **names):
    source, columns = resolve(model), Columns(**names)
    sets = DataSets([data], columns)
    task = choose_task(source, None, sets).for_training(source, sets)
    return Reader.of(source, columns, None, task, None).read([data])


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return Media("x", file.getvalue())


def test_a_photo_comes_out_upright():
    upright, exif = picture("red", (40, 24)), Image.Exif()
    upright.paste((0, 0, 255), (0, 0, 16, 8))
    exif[0x0112] = 6  # the camera was turned clockwise
    lying = saved(upright.rotate(90, expand=True), "JPEG", exif=exif, quality=100, subsampling=0)
    assert abs(np.asarray(read_picture(lying), int) - np.asarray(upright)).max() < 8


@pytest.mark.parametrize(
    ("mode", "value", "kind", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "WEBP", (255, 127, 127)),
        ("LA", (0, 128), "PNG", (127, 127, 127)),
        ("L", 90, "JPEG", (90, 90, 90)),
        ("1", 1, "BMP", (255, 255, 255)),
        ("I;16", 0x8000, "PNG", (128, 128, 128)),
        ("CMYK", (255, 0, 0, 0), "JPEG", (0, 255, 255)),
        ("RGB", (1, 2, 3), "GIF", (1, 2, 3)),
        ("RGB", (200, 100, 50), "TIFF", (200, 100, 50)),
    ],
)
def test_every_kind_of_picture_becomes_rgb(mode, value, kind, expected):
    found = read_picture(saved(Image.new(mode, (16, 16), value), kind))
    assert found.mode == "RGB" and found.getpixel((3, 3)) == pytest.approx(expected, abs=3)


@pytest.mark.parametrize(
    ("kind", "rate", "channels"), [("WAV", 8000, 1), ("FLAC", 44100, 2), ("MP3", 48000, 2)]
)
def test_every_kind_of_sound_becomes_one_channel_at_the_rate(kind, rate, channels):
    samples = tone("mid", 1, rate)[:, None] * ([1], [1.5, 0.5])[channels - 1]
    soundfile.write(file := io.BytesIO(), samples, rate, format=kind)
    found = read_sound(Media("x", file.getvalue()), RATE, 2, "")
    assert len(found) == RATE and abs(found - tone("mid", 1))[800:-800].max() < 0.03


def test_a_long_sound_is_cut_in_its_pauses_and_loses_nothing():
    loud, quiet = tone("mid", 3.2), np.zeros(RATE // 2, np.float32)
    whole = np.concatenate([loud, quiet] * 12)
    pieces = list(windows_of(Media("x", wav(whole)), RATE, 4 * RATE, 100))
    assert np.array_equal(np.concatenate(pieces), whole) and max(map(len, pieces)) <= 4 * RATE
    assert len(pieces) > 11 and not any(piece[-800:].any() for piece in pieces)


def test_every_layout_gives_the_same_examples(vit, tmp_path):
    classes = media_files.write_classes(tmp_path / "classes")
    files = sorted(classes.glob("*/*.png"))
    rows = [{"file_name": f"{f.parent.name}/{f.name}", "label": f.parent.name} for f in files]
    layouts = {name: shutil.copytree(classes, tmp_path / name) for name in ("jsonl", "csv")}
    tiny.write_jsonl(layouts["jsonl"] / "metadata.jsonl", rows)
    (layouts["jsonl"] / "notes.json").write_text('{"about": "something else"}')
    lines = [f" {row['file_name']} ;{row['label']}".replace("/", "\\") for row in rows]
    (layouts["csv"] / "METADATA.CSV").write_text("\r\n".join(["File_Name;Label", *lines, ""]))
    shutil.copytree(classes, tmp_path / "splits" / "train")
    media_files.write_classes(tmp_path / "splits" / "test", 1)
    for name in ("zip/in/seg_train", "zip/in/seg_test/more", "wrapped/images"):
        shutil.copytree(classes, tmp_path / name)
    (tmp_path / "zip/in/annotations").mkdir()
    (tmp_path / "wrapped/labels.json").write_text('{"0": "blue"}')
    layouts |= {name: tmp_path / name for name in ("zip", "wrapped")}
    beside = [{"photo": f"classes/{row['file_name']}", "class": row["label"]} for row in rows]
    inline = [{"image": media_files.inline(f.read_bytes()), "label": f.parent.name} for f in files]
    names = sorted(media_files.COLOURS)
    typed = datasets.Dataset.from_dict(
        {"image": list(map(str, files)), "label": [names.index(row["label"]) for row in rows]},
        datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=names)}),
    )
    typed.save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").to_parquet(tmp_path / "rows.parquet")
    others = [
        tmp_path / name for name in ("splits", "saved", "rows.parquet", "jsonl/metadata.jsonl")
    ]
    others += [tiny.write_jsonl(tmp_path / f"{n}.jsonl", e) for n, e in enumerate((beside, inline))]
    expected = read(vit, classes).tallies[0]
    assert expected.examples == 6
    for data in (*layouts.values(), *others, typed):
        assert read(vit, data).tallies[0].digest == expected.digest, data


def test_sounds_in_a_table(wav2vec2, tmp_path):
    sounds = [tone(pitch, 2, 8000) for pitch in media_files.PITCHES]
    columns = {
        "files": [{"bytes": wav(sound, 8000), "path": "gone.wav"} for sound in sounds],
        "samples": [{"array": sound.tolist(), "sampling_rate": 8000} for sound in sounds],
    }
    for name, cells in columns.items():
        table = pyarrow.table({"audio": cells, "label": list(media_files.PITCHES)})
        parquet.write_table(table, data := tmp_path / f"{name}.parquet")
        found = read_sound(media_of(read(wav2vec2, data).examples[1]), RATE, 9, "")
        assert abs(found - tone("mid", 2))[800:-800].max() < 1e-3


def test_a_picture_does_not_count_towards_the_limit_of_a_row(vit, tmp_path):
    large = [png(picture(colour, (900, 900))) for colour in ("red", "blue")]
    assert len(large[0]) > 1_000_000
    parquet.write_table(
        pyarrow.table({"image": large, "label": ["r", "b"]}), tmp_path / "a.parquet"
    )
    rows = [
        {"image": media_files.inline(each), "label": n} for n, each in zip("rb", large, strict=True)
    ]
    tables = (tmp_path / "a.parquet", tiny.write_jsonl(tmp_path / "b.jsonl", rows))
    assert len({read(vit, table).tallies[0].digest for table in tables}) == 1


def _claiming(width, height):
    """A PNG's header alone."""
    body = b"IHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n\0\0\0\r" + body + struct.pack(">I", zlib.crc32(body)) + b"\0\0\0\0IDAT"
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gone.png", None, r"there is no file .*gone\.png"),
        ("cut.png", png(picture("red"))[:200], r"cut\.png is damaged or cut short"),
        ("empty.jpg", b"", r"empty\.jpg is damaged, or is no image"),
        ("page.jpg", b"<html>", r"page\.jpg is damaged, or is no image"),
        ("print.png", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is no image"),
        ("depth.tif", saved(Image.new("F", (9, 9), 0.5), "TIFF").source, "32 bits for each"),
        ("large.png", _claiming(12_000, 12_000), "over the limit of 120,000,000 pixels"),
        ("huge.png", _claiming(90_000, 90_000), "over the limit of 120,000,000 pixels"),
        ("https://example.com/a.png", None, "nothing is fetched from a URL"),
        ("x" * 300, None, "must be a file's path"),
        ("data:image/png;base64,a", None, "not valid base64"),
        ("gone.wav", None, r"there is no file .*gone\.wav"),
        ("text.wav", b"RIFF and so on", r"text\.wav is damaged, or is no sound"),
        ("silent.wav", wav(np.zeros(0)), "holds no sound"),
        ("nan.wav", wav(np.full(99, np.nan)), "not numbers"),
        ("long.wav", wav(np.zeros(6100), 100), "lasts 61.00 seconds, over the limit of 60"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_row(vit, wav2vec2, tmp_path, name, content, message):
    is_sound, folder = name.endswith(".wav"), tmp_path / "data"
    folder.mkdir()
    (folder / "good").write_bytes(wav(tone("low")) if is_sound else png(picture("red")))
    if content is not None:
        (folder / name).write_bytes(content)
    rows = [{"file_name": "good", "label": "a"}, {"file_name": name, "label": "b"}]
    data = tiny.write_jsonl(folder / "metadata.jsonl", rows)
    with pytest.raises(nt.NibbletuneError, match=rf"metadata\.jsonl, line 2: .*{message}"):
        nt.train(
            nt.TrainConfig(model=wav2vec2 if is_sound else vit, data=data, out=tmp_path / "run")
        )
    assert not (tmp_path / "run").exists()


def test_what_else_a_folder_holds(vit, tmp_path):
    folder = media_files.write_classes(tmp_path / "data")
    for junk in (".DS_Store", "red/._0.png", "red/Thumbs.db", "README.txt"):
        (folder / junk).write_bytes(b"\0")
    picture("red").save(folder / "stray.JPG")
    summary = read(vit, folder).tallies[0].summary()
    assert "6 examples" in summary and "1 skipped (no label), first at file stray.JPG" in summary
    (folder / "green").rename(folder / "train")
    assert "'red' (2), 'train' (2)" in read(vit, folder).tallies[0].summary()
    (folder / "blue" / "IMG_1.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(nt.NibbletuneError, match=r"IMG_1\.HEIC is damaged, or is no image in JPEG"):
        read(vit, folder)


def test_a_file_that_changes_during_a_job_is_noticed(vit, tmp_path):
    examples = read(vit, media_files.write_classes(tmp_path)).examples
    picture("red", seed=9).save(tmp_path / "blue" / "0.png")
    with pytest.raises(nt.NibbletuneError, match=r"0\.png has been changed or removed"):
        media_of(examples[0])


def test_a_published_classifier_keeps_its_labels_only_if_the_data_has_no_others(
    vit, tmp_path, result
):
    rows = [row | {"label": f"LABEL_{n}"} for n, row in enumerate(media_files.PICTURES[:3])]
    shown = nt.preview(vit, data := tiny.write_jsonl(tmp_path / "rows.jsonl", rows))
    assert [each.supervised for each in shown] == ["LABEL_0", "LABEL_1", "LABEL_2"]
    for name, each, count in (
        ("own", data, 10),
        ("new", media_files.write_classes(tmp_path / "c"), 3),
    ):
        nt.train(nt.TrainConfig(model=vit, data=each, out=tmp_path / name, max_steps=1))
        assert len(resolve(tmp_path / name).labels()) == count
    assert "data:image/jpeg;base64," in (report := (tmp_path / "new" / "report.html").read_text())
    assert "Confusion matrix" in report
    one = tmp_path / "c" / "red" / "0.png"
    result("predict", tmp_path / "new", "--data", one, "--out", tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text())["file_name"] == "0.png"
    cells = [{"bytes": png(picture("red", (200, 200))), "path": path} for path in ("a.png", None)]
    parquet.write_table(pyarrow.table({"image": cells}), table := tmp_path / "rows.parquet")
    nt.predict(tmp_path / "new", table, tmp_path / "out.csv")
    names = [line.rsplit(",", 2)[0] for line in (tmp_path / "out.csv").read_text().splitlines()]
    assert names == ["image", "a.png", f'"({len(cells[1]["bytes"]):,} bytes)"']


def test_a_classifier_that_peft_trained(vit, tmp_path):
    options = {"num_labels": 3, "ignore_mismatched_sizes": True}
    base = transformers.AutoModelForImageClassification.from_pretrained(vit, **options)
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["classifier"])
    theirs = tiny.perturb(peft.get_peft_model(base, config)).eval()
    theirs.save_pretrained(tmp_path / "adapter")
    nt.merge(tmp_path / "adapter", tmp_path / "merged")
    merged = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "merged")
    pixels = torch.randn(2, 3, 28, 28)
    assert tiny.error(merged(pixels).logits, theirs(pixels).logits) < 1e-5


def test_loftq_on_convolutions(tmp_path):
    resnet = media_models.save_classifier("ResNet", tmp_path / "resnet")
    data, settings = media_files.write_classes(tmp_path / "data"), {"rank": 4, "samples": 0}
    settings |= {"init": "loftq", "dtype": "bfloat16", "max_steps": 1}
    assert nt.train(nt.TrainConfig(model=resnet, data=data, out=tmp_path / "run", **settings)).steps
