"""A minimal RTSP camera, which sends one H.264 clip over RTP and keeps the connection open."""

import re
import socket
import socketserver
import struct
from contextlib import suppress

SDP = (
    "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=camera\r\nc=IN IP4 127.0.0.1\r\nt=0 0\r\n"
    "m=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=fmtp:96 packetization-mode=1\r\na=control:track\r\n"
)


class RtspCamera(socketserver.StreamRequestHandler):
    """The server has `access_units`, `tcp_status` (the reply to a SETUP over TCP) and a list of `transports`."""

    def handle(self):
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as self.udp_socket:
            self.udp_socket.bind(("127.0.0.1", 0))
            while request := self.read_request():
                self.respond(request)

    def read_request(self):
        request = b""
        while not request.endswith(b"\r\n\r\n"):
            if not (line := self.rfile.readline()):
                return None
            request += line
        return request.decode(errors="replace")

    def respond(self, request):
        status, headers, body = 200, "Session: 1\r\n", ""
        if request.startswith("DESCRIBE"):
            headers, body = f"Content-Type: application/sdp\r\nContent-Length: {len(SDP)}\r\n", SDP
        elif request.startswith("SETUP"):
            transport = re.search(r"Transport: (\S+)", request)[1]
            self.client_port = int(match[1]) if (match := re.search(r"client_port=(\d+)", transport)) else None
            self.server.transports.append("udp" if self.client_port else "tcp")
            status = 200 if self.client_port else self.server.tcp_status
            headers += f"Transport: {transport}\r\n"
        sequence = re.search(r"CSeq: (\d+)", request)[1]
        self.wfile.write(f"RTSP/1.0 {status} -\r\nCSeq: {sequence}\r\n{headers}\r\n{body}".encode())
        if request.startswith("PLAY"):
            self.send_clip()

    def send_clip(self):
        sequence = 0
        for index, access_unit in enumerate(self.server.access_units):
            units = re.split(b"\0?\0\0\1", access_unit)[1:]
            for unit in units:
                sequence += 1
                packet = struct.pack(">2BH2I", 128, 96 | 128 * (unit is units[-1]), sequence, 9000 * index, 1) + unit
                if self.client_port:
                    self.udp_socket.sendto(packet, ("127.0.0.1", self.client_port))
                else:
                    self.wfile.write(struct.pack(">cBH", b"$", 0, len(packet)) + packet)
