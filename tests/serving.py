"""A real server on a free port, and what its shared model is taught."""

import json
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import openai

import nibbletune as nt

KEY, SYSTEM = "sesame", "Be brief."
PLACE = {"device": "cpu", "dtype": "float32"}
MARKUP = "<img src=x><b>hé</b>"
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "sky", "parameters": CITY}}]


class Server:
    def __init__(self, serving, key):
        self.url, self.models, self.stop, self._key = serving.url, serving.models, serving.stop, key
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key or "none",
            max_retries=0,
            timeout=60,
            http_client=openai.DefaultHttpxClient(trust_env=False),
            _strict_response_validation=True,
        )

    def chat(self, message, **options):
        messages = [user(message)] if isinstance(message, str) else message
        options = {"model": self.models[0], "temperature": 0} | options
        return self.client.chat.completions.create(messages=messages, **options)

    def send(self, path, body=None, **headers):
        """Returns the connection, whose response has not been read."""
        connection = HTTPConnection(urlsplit(self.url).netloc, timeout=60)
        headers = ({"Authorization": f"Bearer {self._key}"} if self._key else {}) | headers
        body = json.dumps(body).encode() if isinstance(body, dict | list) else body
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def ask(self, path, body=None, **headers):
        return answer_of(self.send(path, body, **headers))


def answer_of(connection):
    with connection.getresponse() as response:
        status, body = response.status, json.load(response)
    connection.close()
    if status != 200:
        assert openai.types.ErrorObject.model_validate(body["error"], strict=True).message
        assert body["error"].keys() == {"message", "type", "param", "code"}
    return status, body.get("error", body)


def user(content):
    return {"role": "user", "content": content}


@contextmanager
def running(model, api_key=None, **options):
    ready = Future()
    with ThreadPoolExecutor(1) as pool:
        options = PLACE | {"port": 0, "api_key": api_key, "on_ready": ready.set_result} | options
        serving = pool.submit(nt.serve, model, **options)
        serving.add_done_callback(
            lambda _: ready.done() or ready.set_exception(serving.exception())
        )
        server = Server(ready.result(), api_key)
        try:
            yield server
        finally:
            server.stop()
            serving.result()
