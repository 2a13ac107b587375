"""The reward in the GRPO benchmark. It has a file to itself, so that loading it costs no memory."""


def scattered(completion_ids: list[list[int]], **_: object) -> list[float]:
    """It differs within every group, so that no backward pass can be left out."""
    return [sum(tokens) % 101 / 100 for tokens in completion_ids]
