"""How a run's rows became text, so that the model is later asked in the same way."""

from datetime import date

from pydantic import BaseModel

FIRST_LAYOUT, LAYOUT = 1, 2
MEDIA_OPTIONS = ("image_size", "language", "prompt")
TOKENIZER_KEY = "nibbletune_prompting"  # of the copy in tokenizer_config.json


class Prompting(BaseModel):
    """A run that has none was trained before these were recorded, in the first layout."""

    layout: int = LAYOUT  # the rules by which rows become examples
    today: date | None = None  # what a chat template took for the date
    separator: str | None = None  # between prompt and answer, without a template; None if unused
    system: str | None = None  # the system prompt that every row had
    columns: dict[str, str] = {}  # the names that were given, by kind
    image_size: int | None = None  # these three are MEDIA_OPTIONS, as given or as the task chose
    language: str | None = None
    prompt: str | None = None  # for an image that came with none
    has_images: bool = False  # whether a language model's rows had any

    @property
    def legacy(self) -> bool:
        return self.layout == FIRST_LAYOUT

    def with_separator(self, prompt: str) -> str:
        """What a model without a chat template is asked to continue."""
        return prompt.removesuffix(self.separator) + self.separator if self.separator else prompt
