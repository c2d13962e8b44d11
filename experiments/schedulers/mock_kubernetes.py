"""A stand-in for Kubernetes's API server, which answers the two requests of JAX's detection.

python mock_kubernetes.py FOLDER ADDRESS PORT

FOLDER has its ca.crt and key, and answers.json with the answer to each path and query.
"""

import http.server
import json
import ssl
import sys
import urllib.parse
from pathlib import Path


def serve(folder: Path, address: str, port: int) -> None:
    answers = json.loads((folder / "answers.json").read_text())

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            answer = answers.get(urllib.parse.unquote(self.path))
            self.send_response(200 if answer else 403)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer or {}).encode())

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "ca.crt", folder / "key")
    with http.server.ThreadingHTTPServer((address, port), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        (folder / "ready").touch()
        server.serve_forever()


if __name__ == "__main__":
    serve(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
