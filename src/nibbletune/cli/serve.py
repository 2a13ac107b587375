from typing import Annotated

from typer import Option

from nibbletune.cli import shared


def command(
    model: shared.Model,
    host: Annotated[
        str, Option(help="The address to listen on; 0.0.0.0 lets other computers in.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        str | None,
        Option(help="The key that clients must send.", show_default="$NIBBLETUNE_API_KEY"),
    ] = None,
    allow_no_key: Annotated[
        bool, Option("--allow-no-key", help="Let other computers in without a key.")
    ] = False,
    quant: shared.Quant = None,
    device: shared.Device = "auto",
    dtype: shared.Dtype = "auto",
    matmul: shared.Matmul = "auto",
) -> None:
    """Offer a model through OpenAI's API, with a page to try it on."""
    from nibbletune.server.job import serve

    serve(
        model,
        host=host,
        port=port,
        api_key=api_key,
        allow_no_key=allow_no_key,
        quant=quant,
        device=device,
        dtype=dtype,
        matmul=matmul,
    )
