"""Small pictures and sounds that a tiny model can tell apart."""

import base64
import io

import numpy as np
import soundfile
from PIL import Image

COLOURS = {"red": (220, 30, 30), "green": (30, 200, 60), "blue": (40, 50, 230)}
PITCHES = {"low": 200, "mid": 900, "high": 2500}
RATE = 16000


def picture(colour, size=(28, 28), seed=0):
    noise = np.random.default_rng(seed).integers(-25, 25, (*size[::-1], 3))
    return Image.fromarray((noise + COLOURS[colour]).clip(0, 255).astype(np.uint8))


def tone(pitch, seconds=0.2, rate=RATE):
    times = np.arange(round(seconds * rate)) / rate
    return (0.4 * np.sin(2 * np.pi * PITCHES[pitch] * times)).astype(np.float32)


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def wav(samples, rate=RATE):
    soundfile.write(file := io.BytesIO(), samples, rate, "FLOAT", format="WAV")
    return file.getvalue()


def inline(content):
    return f"data:application/octet-stream;base64,{base64.b64encode(content).decode()}"


def _content(address):
    return io.BytesIO(base64.b64decode(address.partition(",")[2]))


def picture_at(address):
    return Image.open(_content(address))


def sound_at(address):
    return soundfile.read(_content(address), dtype="float32")[0]


def write_classes(folder, count=2):
    for colour in COLOURS:
        (folder / colour).mkdir(parents=True)
        for number in range(count):
            picture(colour, seed=number).save(folder / colour / f"{number}.png")
    return folder


_SIZES = [(32, 32), (56, 28), (30, 60)]
PICTURES = [
    {"image": inline(png(picture(colour, _SIZES[n // 3 % 3], n))), "label": colour}
    for n, colour in enumerate([*COLOURS] * 3)
]
SOUNDS = [
    {"audio": inline(wav(tone(pitch, 0.2 + 0.05 * (n % 2)) * (1 - n / 20))), "label": pitch}
    for n, pitch in enumerate([*PITCHES] * 3)
]
