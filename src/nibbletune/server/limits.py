"""What the server refuses to exceed. docs/serving.md states each."""

BODY_BYTES = 2 * 2**20
BODY_BYTES_WITH_MEDIA = 16 * 2**20  # for a model that takes images or sound
BODY_SECONDS = 30  # to send it, since a request holds a place meanwhile
REQUESTS = 128  # being answered or waiting
ANSWERS = 32  # of one request
ROWS = 2048  # of one request to predict or embed
STOPS, STOP_CHARACTERS = 16, 1000
TOOLS = 128
CONTEXT = 32_768  # for a model that states none
