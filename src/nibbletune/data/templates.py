"""The chat templates that come with nibbletune. All but Alpaca's render tools and reasoning."""

from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from nibbletune.data.readers import text_file
from nibbletune.errors import NibbletuneError, log

PLAIN, CHATML, ALPACA, THINKING = "plain", "chatml", "alpaca", "thinking"
ALPACA_INPUT = "### Input:\n"

_TURNS = r"""
{%- if tools -%}
    {%- set own = messages[0].role == 'system' -%}
    {{- opening('system') ~ (messages[0].content ~ '\n\n' if own else '') -}}
    {{- 'You can call these tools:\n' -}}
    {%- for tool in tools -%}
        {{- (tool.function or tool) | tojson ~ '\n' -}}
    {%- endfor -%}
    {{- '\nTo call one, answer in this form:\n' -}}
    {{- '<tool_call>\n{"name": "...", "arguments": {...}}\n</tool_call>' ~ closing('system') -}}
{%- endif -%}
{%- for message in messages -%}
    {%- if not (tools and loop.first and message.role == 'system') -%}
        {{- opening(message.role) -}}
        {%- if message.reasoning_content -%}
            {{- '<think>\n' ~ message.reasoning_content ~ '\n</think>\n\n' -}}
        {%- endif -%}
        {{- message.content or '' -}}
        {%- for entry in message.tool_calls or [] -%}
            {%- set call = entry.function or entry -%}
            {{- '\n' if message.content or not loop.first else '' -}}
            {{- '<tool_call>\n{"name": ' ~ call.name | tojson ~ ', "arguments": ' -}}
            {{- call.arguments if call.arguments is string else call.arguments | tojson -}}
            {{- '}\n</tool_call>' -}}
        {%- endfor -%}
        {{- closing(message.role) -}}
    {%- endif -%}
{%- endfor -%}
{{- opening('assistant') if add_generation_prompt else '' -}}
"""
_PLAIN = r"""{%- macro opening(role) -%}{{ role | capitalize ~ ':\n' }}{%- endmacro -%}
{%- macro closing(role) -%}{{ (eos_token if role == 'assistant' else '') ~ '\n\n' }}{%- endmacro -%}
{{- bos_token if bos_token and bos_token != eos_token else '' -}}"""
_CHATML = r"""{%- macro opening(role) -%}{{ '<|im_start|>' ~ role ~ '\n' }}{%- endmacro -%}
{%- macro closing(role) -%}{{ '<|im_end|>\n' }}{%- endmacro -%}"""
# The wording is Stanford Alpaca's, which models and recipes of that type expect to the letter.
ALPACA_TEMPLATE = r"""{{- bos_token if bos_token and bos_token != eos_token else '' -}}
{%- if messages[0].role != 'system' -%}
    {{- 'Below is an instruction that describes a task' -}}
    {%- if '\n\n### Input:\n' in messages[0].content -%}
        {{- ', paired with an input that provides further context' -}}
    {%- endif -%}
    {{- '. Write a response that appropriately completes the request.\n\n' -}}
{%- endif -%}
{%- for message in messages -%}
    {%- if message.role == 'assistant' -%}
        {{- '### Response:\n' ~ message.content ~ eos_token ~ '\n\n' -}}
    {%- else -%}
        {{- ('### Instruction:\n' if message.role == 'user' else '') ~ message.content ~ '\n\n' -}}
    {%- endif -%}
{%- endfor -%}
{{- '### Response:\n' if add_generation_prompt else '' -}}"""
_THINKING_ON = (
    "{%- set enable_thinking = enable_thinking if enable_thinking is defined else true -%}"
    "{%- set thinking = thinking if thinking is defined else enable_thinking %}"
)


def with_thinking_on(template: str) -> str:
    """A template that is saved so asks for a thought in every program that renders it."""
    return _THINKING_ON + template.removeprefix(_THINKING_ON)


def require_template(choice: str) -> None:
    """As far as can be told without the tokenizer."""
    if choice.lower() not in (PLAIN, ALPACA, THINKING, CHATML):
        _read(choice)


def _read(name: str) -> str:
    if not Path(name).is_file():
        raise NibbletuneError(
            f"--template is alpaca, chatml, plain, thinking or a Jinja file, not '{name[:60]}'."
        )
    with text_file(Path(name)) as file:
        if not (template := file.read()).strip():
            raise NibbletuneError(f"The template {name} is empty.")
    return template


def template_for(choice: str, tokenizer: Any) -> str:
    """`choice` is the name of one of ours, or a Jinja file."""
    if choice.lower() == PLAIN:
        return _PLAIN + _TURNS
    if choice.lower() == ALPACA:
        return ALPACA_TEMPLATE
    if choice.lower() == THINKING and not Path(choice).is_file():
        if not tokenizer.chat_template:
            raise NibbletuneError("This model has no chat template. Use --template plain.")
        return with_thinking_on(tokenizer.get_chat_template())
    if choice.lower() == CHATML:
        if best_built_in(tokenizer) != CHATML:
            raise NibbletuneError(
                "This model has no <|im_start|> and <|im_end|> tokens. Use --template plain."
            )
        wants_bos = tokenizer("a").input_ids[0] == tokenizer.bos_token_id
        own_token = tokenizer.bos_token != "<|im_start|>"
        return _CHATML + "{{- bos_token -}}" * (wants_bos and own_token) + _TURNS
    template = _read(choice)
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "a"}], chat_template=template)
    except TemplateSyntaxError as error:
        raise NibbletuneError(f"{choice}, line {error.lineno}: {error.message}") from None
    except Exception as error:  # whether it takes the data is seen when that is read
        log.debug(f"{choice} refuses a lone user's turn: {error}")
    return template


def best_built_in(tokenizer: Any) -> str:
    return CHATML if {"<|im_start|>", "<|im_end|>"} <= tokenizer.get_added_vocab().keys() else PLAIN
