"""The keys of an axolotl recipe whose meaning depends on the model."""

from typing import Any

from nibbletune.data.chat import ChatFormat
from nibbletune.errors import NibbletuneError, log, muted, suggestion
from nibbletune.formats import axolotl
from nibbletune.formats.axolotl_datasets import OUR_TEMPLATES
from nibbletune.hf.loading import context_length
from nibbletune.jobs.train.inputs import objective_and_reader
from nibbletune.models.sources import Source, resolve
from nibbletune.progress import silenced
from nibbletune.settings import TrainConfig
from nibbletune.training.commands import located

_ANSWER = "zqanswerqz"  # no template writes this itself


def fit_to_model(config: TrainConfig, theirs: axolotl.Translation, flags: dict[str, Any]) -> None:
    source, template = resolve(config.model), theirs.named_template
    if theirs.base and "model" not in flags and located(theirs.base) != located(source.base):
        raise NibbletuneError(
            f"The adapter in {config.model} is for {source.base}, and base_model is {theirs.base}. "
            "Change base_model, or base_model_name_or_path in the adapter's config."
        )
    context = context_length(source.config())
    if "max_length" not in flags and context and (config.max_length or 0) > context:
        log.warning(f"An example is cut at the model's {context:,} positions, not at sequence_len.")
        config.max_length = context
    if template and not config.template:
        if source.tokenizer().chat_template:
            hint = suggestion(template, set(OUR_TEMPLATES) - {template})
            log.warning(f"The model's own chat template stands in for {template}.{hint}")
        elif template in OUR_TEMPLATES:
            config.template = template
        else:
            raise NibbletuneError(
                f"nibbletune has no {template} template, and the model has none of its own. "
                "Pass a Jinja file as --template."
            )
    if theirs.end_tokens and "template" not in flags:
        _check_end_tokens(config, source, theirs.end_tokens)


def _check_end_tokens(config: TrainConfig, source: Source, named: list[str]) -> None:
    """The token that closes an answer is trained on, so the recipe must not mean another."""
    with muted(), silenced():  # the job will make the notes
        tokenizer = objective_and_reader(config, source, None)[2].tokenizer
    closing = _tokens_after_answers(tokenizer) or [tokenizer.eos_token]
    if not set(named) & set(closing):
        raise NibbletuneError(
            f"eot_tokens names {', '.join(named)}, but an answer ends with {closing[0]} in this "
            "chat template. Name that token, or pass the template that you mean as --template."
        )


def _tokens_after_answers(tokenizer: Any) -> list[str]:
    """Some templates close the last answer with another token than the earlier ones."""
    if not tokenizer.chat_template:
        return []
    exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _ANSWER}]
    longest_first = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
    found = (
        next(filter(following.lstrip().startswith, longest_first), None)
        for following in ChatFormat(tokenizer).render(exchange * 2).split(_ANSWER)[1:]
    )
    return [token for token in found if token]
