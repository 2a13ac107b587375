"""Bringing images of any shape to a few sizes, so that those of one size can share a pass."""

from typing import Any

from nibbletune.hf.diffusion.families import Frame

_SIZES_ALONG_A_SIDE = 16


def frame_for(size: tuple[int, int], side: int, step: int) -> Frame:
    """The longer side becomes `side`, and a little is cut from both ends of one of the two."""
    coarse = step * max(side // _SIZES_ALONG_A_SIDE // step, 1)
    scaled = [length * side / max(size) for length in size]
    width, height = (min(max(round(each / coarse), 1) * coarse, side) for each in scaled)
    width, height = (
        side if each == side else new for each, new in zip(scaled, (width, height), strict=True)
    )
    cover = max(width / size[0], height / size[1])
    left, top = (round((size[0] * cover - width) / 2), round((size[1] * cover - height) / 2))
    return Frame(size[1], size[0], top, left, height, width)


def framed(picture: Any, frame: Frame) -> Any:
    from PIL import Image, ImageOps

    return ImageOps.fit(picture, (frame.width, frame.height), Image.Resampling.LANCZOS)
