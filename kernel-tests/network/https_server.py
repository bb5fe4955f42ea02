"""Serves the working directory over TLS on the inherited standard input, a listening socket."""

import http.server
import socket
import ssl


class Handler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("../server.pem", "../server.key")
server = http.server.ThreadingHTTPServer(None, Handler, bind_and_activate=False)
server.socket = context.wrap_socket(socket.socket(fileno=0), server_side=True)
server.serve_forever()
