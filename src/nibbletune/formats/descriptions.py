"""The files that describe a result. Users have files of these names too, and those stay."""

from pathlib import Path

from nibbletune.errors import log

REPORT_FILE, CARD_FILE, RECIPE_FILE = "report.html", "README.md", "recipe.yml"
MODELFILE = "Modelfile"
MARK = "Written by nibbletune, which replaces this file while this line is in it."


def stored_in(folder: Path) -> list[Path]:
    paths = (folder / name for name in (REPORT_FILE, CARD_FILE, RECIPE_FILE, MODELFILE))
    return [path for path in paths if path.is_file() and MARK.encode() in path.read_bytes()]


def write(stage: Path, folder: Path, texts: dict[str, str]) -> None:
    """`stage` will join `folder`. Each text holds the mark."""
    own = stored_in(folder)
    for name, text in texts.items():
        if (folder / name).exists() and folder / name not in own:
            log.warning(f"{folder / name} is yours, so it stays as it is.")
        else:
            # As bytes, or Windows would change the line ends in a Modelfile's system prompt.
            (stage / name).write_bytes(text.encode(errors="backslashreplace"))
