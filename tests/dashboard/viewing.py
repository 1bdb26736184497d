"""`milepost view` as a process of its own."""

import json
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager
from typing import NamedTuple


class Address(NamedTuple):
    link: str

    @property
    def origin(self):
        return self.link.partition("/#")[0]

    def fetch(self, path, token=None, **query):
        """Gives the status and the body."""
        token = self.link.partition("token=")[2] if token is None else token
        url = f"{self.origin}{path}?{urllib.parse.urlencode(query, doseq=True)}"
        request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
                return reply.status, reply.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()

    def get(self, route, **query):
        status, body = self.fetch(f"/api/{route}", **query)
        assert status == 200, body
        return json.loads(body)


def viewing(*folders):
    return viewing_with([sys.executable, "-m", "milepost", "view", *folders])


@contextmanager
def viewing_with(command, **place):
    with subprocess.Popen([*command, "--port", "0"], stdout=subprocess.PIPE, text=True, **place) as process:
        try:
            yield Address(process.stdout.readline().split()[1])
        finally:
            process.terminate()
