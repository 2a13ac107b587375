"""Settings that would have no effect beside the others, and so are refused. Imports no torch."""

from nibbletune.errors import NibbletuneError
from nibbletune.settings import TrainConfig

_LOW_RANK = {"rank", "alpha", "rslora", "init", "loftq_iters", "calibration"}
_SETTINGS_OF = {
    "lora": _LOW_RANK | {"target_parameters"},
    "dora": _LOW_RANK,
    "oft": {"oft_block_size"},
    "boft": {"oft_block_size", "butterfly_factor"},
}
_METHOD_SETTINGS = set().union(*_SETTINGS_OF.values())
ADAPTER_SETTINGS = _METHOD_SETTINGS | {"method", "dropout", "targets", "modules_to_save"}
_BLOCK_SETTINGS = {"quant_block_size", "double_quant"}


def check_quant_settings(config: TrainConfig, *, as_stored: bool) -> None:
    if config.quant is None and as_stored:
        _refuse(config, _BLOCK_SETTINGS, f"{config.model} is used as stored")
    if config.quant == "none":
        _refuse(config, _BLOCK_SETTINGS, "nothing is quantized")


def check_adapter_settings(config: TrainConfig, *, has_adapter: bool) -> None:
    if has_adapter:
        _refuse(config, ADAPTER_SETTINGS, f"{config.model} already has an adapter")
        return
    _refuse(
        config, _METHOD_SETTINGS - _SETTINGS_OF[config.method], f"the method is {config.method}"
    )
    if config.init != "calibrated":
        _refuse(config, {"calibration"}, "it is for --init calibrated")
    if config.init != "loftq":
        _refuse(config, {"loftq_iters"}, "it is for --init loftq")
    elif config.quant == "none":
        raise NibbletuneError("--init loftq makes up for quantization, and --quant is none.")


def _refuse(config: TrainConfig, settings: set[str], reason: str) -> None:
    defaults = TrainConfig.model_fields
    if given := [
        name for name in sorted(settings) if getattr(config, name) != defaults[name].default
    ]:
        raise NibbletuneError(f"{', '.join(given)} cannot be set here: {reason}.")
