"""Images that are downloaded once, many at a time. This replaces a global dict, which each worker loses.

The images come from a web server that this script starts on loopback. It needs Pillow.
"""

import io
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import torch
from PIL import Image

from epochless import DataLoader, cached

urlopen = urllib.request.build_opener(urllib.request.ProxyHandler({})).open  # a proxy cannot reach our loopback
requests_served = []


class WebImages(torch.utils.data.Dataset):
    def __init__(self, urls):
        self.urls = urls

    def __len__(self):
        return len(self.urls)

    def __getitem__(self, index):
        with urlopen(self.urls[index], timeout=30) as response:
            return np.array(Image.open(io.BytesIO(response.read())).convert("RGB"))


class GreySquares(BaseHTTPRequestHandler):
    """Answers /7.png with a square of grey level 7."""

    def do_GET(self):
        requests_served.append(self.path)
        self.send_response(200)
        self.end_headers()
        Image.new("L", (32, 32), int(self.path[1:].removesuffix(".png"))).save(self.wfile, "PNG")

    def log_message(self, *arguments):
        pass


def main():
    with ThreadingHTTPServer(("127.0.0.1", 0), GreySquares) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        urls = [f"http://127.0.0.1:{server.server_port}/{level}.png" for level in range(40)]
        dataset = cached(WebImages(urls), threads=16)  # each worker waits for 16 downloads at once
        # The workers are not persistent: each pass has new ones, and the downloads outlive them.
        with DataLoader(dataset, batch_size=8, shuffle=True, num_workers=2) as loader:
            for epoch in range(3):
                levels = {level for images in loader for level in images[:, 0, 0, 0].tolist()}
                print(f"pass {epoch}: {len(levels)} different images, {dataset.stats().misses} misses so far")
        server.shutdown()
    print(f"{len(requests_served)} requests in all, of which {dataset.stats().checks} checked what the cache holds")


if __name__ == "__main__":
    main()
