"""A server on loopback that speaks OpenAI's protocol, as well or as badly as a test asks."""

import contextlib
import http.server
import json
import math
import threading


def completion(text, *places, finish="stop"):
  """A chat's answer. Each place has its likeliest tokens' chances, the chosen token's first."""

  def entry(token, chance):
    return {"token": token, "logprob": math.log(chance)}

  content = [
    entry(*next(iter(place.items()))) | {"top_logprobs": [entry(*o) for o in place.items()]}
    for place in places
  ]
  choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish}
  return {"choices": [choice | {"logprobs": {"content": content} if places else None}]}


class Request(http.server.BaseHTTPRequestHandler):
  def do_POST(self):
    self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
    self.text = self.body.get("prompt") or self.body["messages"][-1]["content"]
    self.server.requests.append(self)
    with contextlib.suppress(OSError):  # The client may have given up.
      act = self.server.script.pop(0) if self.server.script else self.server.answer
      if (answer := act(self)) is not None:
        self.reply(200, json.dumps(answer))

  def reply(self, status, text, reason=None, **headers):
    self.send_response(status, reason)
    for name, value in {"Content_Length": len(text.encode()), **headers}.items():
      self.send_header(name.replace("_", "-"), str(value))
    self.end_headers()
    self.wfile.write(text.encode())

  def log_message(self, *arguments):
    pass


class Server(http.server.ThreadingHTTPServer):
  """Meets requests with the functions in `script`, one each, and later ones with `answer`."""

  request_queue_size = 64

  def __init__(self):
    super().__init__(("127.0.0.1", 0), Request)
    self.url = f"http://127.0.0.1:{self.server_port}/v1"
    self.requests, self.script, self.closing = [], [], threading.Event()
    self.answer = lambda request: completion("A")


@contextlib.contextmanager
def serving():
  with Server() as server:
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
      yield server
    finally:
      server.closing.set()
      server.shutdown()


def status(code, text="It went wrong.", **headers):
  return lambda request: request.reply(code, text, **headers)


def hang(request):
  request.server.closing.wait()


def drip(request):
  request.reply(200, "", Content_Length=10**6)
  while not request.server.closing.wait(0.02):
    request.wfile.write(b" ")


def drop(request):
  request.connection.close()


def cut_short(request):
  request.reply(200, '{"choices": [', Content_Length=1000)
