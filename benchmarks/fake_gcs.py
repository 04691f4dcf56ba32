"""A stand-in for Cloud Storage's JSON API on loopback, which remembers every change.

So the state after a kill at any moment is a prefix of its history. It serves gcsfs and TensorStore.
"""

import contextlib
import dataclasses
import itertools
import json
import re
import threading
from collections.abc import Iterator, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET = "bucket"
_ROUTE = re.compile(r"(?:/upload|/download)?/storage/v1/b/([^/]+)(/o)?(?:/([^/]+))?(?:/(.+))?")

_Reply = tuple[int, Any, dict[str, str]]  # Status, body and headers.


def client_environment(address: str) -> dict[str, str]:
  """Points every client at `address`, with no credentials to look for and no other host to try."""
  return {
    "STORAGE_EMULATOR_HOST": f"http://{address}",
    "FSSPEC_GCS_TOKEN": "anon",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # It asks for the bucket's kind over gRPC.
    "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
    "TENSORSTORE_GCS_BACKEND": "gcs",  # Or Orbax would ask the same.
    "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
    "NO_GCE_CHECK": "true",
    **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), address),
  }


@dataclasses.dataclass
class Store:
  """The one bucket.

  Attributes:
    objects: Each one's generation and content.
    history: Each change, as the object's name and its new content, or None once it is deleted.
    uploaded: The size of each upload, with the object's name.
    refusals: The status with which to answer requests whose `METHOD NAME` matches a pattern.
  """

  address: str = ""
  objects: dict[str, tuple[int, bytes]] = dataclasses.field(default_factory=dict)
  history: list[tuple[str, bytes | None]] = dataclasses.field(default_factory=list)
  uploaded: list[tuple[str, int]] = dataclasses.field(default_factory=list)
  refusals: dict[str, int] = dataclasses.field(default_factory=dict)

  def __post_init__(self) -> None:
    self.guard, self._numbers = threading.RLock(), itertools.count(1)
    self._sessions: dict[str, tuple[str, bytearray]] = {}

  def set(self, name: str, content: bytes | None) -> None:
    """Writes or deletes an object."""
    with self.guard:
      self.history.append((name, content))
      if content is None:
        self.objects.pop(name, None)
      else:
        self.objects[name] = next(self._numbers), content

  def answer(self, method: str, url: str, headers: Any, body: bytes) -> _Reply:
    """Serves one request."""
    query = dict(parse_qsl(urlsplit(url).query))
    if not (route := _ROUTE.fullmatch(urlsplit(url).path.rstrip("/"))) or route[1] != BUCKET:
      return _error(404)
    name, verb = unquote(route[3] or "") or query.get("name", ""), route[4] or ""
    if (kind := query.get("uploadType")) == "multipart":
      boundary = b"\n--" + headers.get_param("boundary").encode()
      parts = (b"\n" + body).split(boundary)[1:3]
      metadata, body = (re.split(rb"\r?\n\r?\n", part, maxsplit=1)[1] for part in parts)
      name = json.loads(metadata)["name"]
    for pattern, status in self.refusals.items():
      if re.search(pattern, f"{method} {name}"):
        return _error(status)
    generation, content = self.objects.get(name, (0, b""))
    if int(query.get("ifGenerationMatch", generation)) != generation:
      return _error(412)
    if kind == "resumable":
      return self._resumable(name, query, headers, body)
    if kind:
      return self._upload(name, body)
    if not name:
      return 200, self._list(query) if route[2] else {"kind": "storage#bucket", "name": BUCKET}, {}
    if verb == "compose":
      sources = [source["name"] for source in json.loads(body)["sourceObjects"]]
      if not self.objects.keys() >= {*sources}:
        return _error(404)
      self.set(name, b"".join(self.objects[source][1] for source in sources))
      return 200, self._metadata(name), {}
    if not generation:
      return _error(404)
    if verb.startswith("rewriteTo/"):
      self.set(target := unquote(verb.rpartition("/")[2]), content)
      return 200, {"done": True, "resource": self._metadata(target)}, {}
    if verb:
      return _error(400)
    if method == "DELETE":
      self.set(name, None)
      return 204, b"", {}
    if int(query.get("ifGenerationNotMatch", 0)) == generation:
      return 304, b"", {}
    if query.get("alt") != "media":
      return 200, self._metadata(name), {}
    return _download(content, headers.get("Range"), {"x-goog-generation": str(generation)})

  def _upload(self, name: str, content: bytes) -> _Reply:
    self.uploaded.append((name, len(content)))
    self.set(name, content)
    return 200, self._metadata(name), {}

  def _resumable(self, name: str, query: Mapping[str, str], headers: Any, body: bytes) -> _Reply:
    if "upload_id" not in query:
      session = str(next(self._numbers))
      self._sessions[session] = name or json.loads(body)["name"], bytearray()
      place = f"/upload/storage/v1/b/{BUCKET}/o?uploadType=resumable&upload_id={session}"
      return 200, b"", {"Location": f"http://{self.address}{place}"}
    name, content = self._sessions[query["upload_id"]]
    content += body
    if headers["Content-Range"].rpartition("/")[2] != str(len(content)):
      return 308, b"", {"Range": f"bytes=0-{len(content) - 1}"}
    return self._upload(name, bytes(content))

  def _metadata(self, name: str) -> dict[str, str]:
    generation, content = self.objects[name]
    found = {"kind": "storage#object", "bucket": BUCKET, "name": name, "size": str(len(content))}
    return found | {"generation": str(generation), "metageneration": "1"}

  def _list(self, query: Mapping[str, str]) -> dict[str, Any]:
    prefix, items, folders = query.get("prefix", ""), [], set()
    start, end = query.get("startOffset", ""), query.get("endOffset", "\U0010ffff")
    for name in sorted(n for n in self.objects if n.startswith(prefix) and start <= n < end):
      head, slash, _ = name.removeprefix(prefix).partition("/")
      if slash and query.get("delimiter"):
        folders.add(f"{prefix}{head}/")
      else:
        items.append(self._metadata(name))
    return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}


def _error(status: int) -> _Reply:
  return status, {"error": {"code": status, "message": f"Refused with status {status}"}}, {}


def _download(content: bytes, wanted: str | None, headers: dict[str, str]) -> _Reply:
  if not wanted:
    return 200, content, headers
  first, last = wanted.removeprefix("bytes=").split("-")
  start = int(first) if first else max(len(content) - int(last), 0)
  if not (part := content[start : int(last) + 1 if first and last else None]):
    return _error(416)
  place = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
  return 206, part, headers | {"Content-Range": place}


@contextlib.contextmanager
def serving() -> Iterator[Store]:
  """Serves an empty bucket on a free port of 127.0.0.1."""
  store = Store()

  class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def serve(self) -> None:
      body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
      if len(body) < length:
        return  # The client died, and half an upload makes no object.
      with store.guard:
        status, reply, headers = store.answer(self.command, self.path, self.headers, body)
      reply = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
      self.send_response(status)
      for header in (headers | {"Content-Length": str(len(reply))}).items():
        self.send_header(*header)
      self.end_headers()
      self.wfile.write(reply)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def handle(self) -> None:
      with contextlib.suppress(ConnectionError):  # gcsfs cancels requests.
        super().handle()

    def log_message(self, *args: Any) -> None:
      pass

  class Server(ThreadingHTTPServer):
    request_queue_size = 256

  with Server(("127.0.0.1", 0), Handler) as server:
    store.address = f"127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
      yield store
    finally:
      server.shutdown()
