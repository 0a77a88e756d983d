"""The Pythons that `fetch-tools frameworks` makes, and a folder that holds the probe."""

import json
import os
import shutil
import socketserver
import subprocess
import tempfile
import threading
import unittest
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
TOOLS = REPO / ".tools/frameworks"
OLDEST, CURRENT = (str(TOOLS / name / "bin/python") for name in ["oldest", "current"])
# Each version of JAX, as the PYTHONPATH that selects it.
JAXES = {"0.5.3": str(TOOLS / "jax-0.5.3"), "current": ""}


def run(python, code, *paths, env=None):
    env = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": ":".join(str(path) for path in paths if path),
        **(env or {}),
    }
    done = subprocess.run(
        [python, "-c", code], env=env, capture_output=True, text=True, timeout=200, check=False
    )
    return done.returncode, done.stdout, done.stderr


class WithProbe(unittest.TestCase):
    def setUp(self):
        self.probe = self.folder()
        shutil.copy(REPO / "src/agent/metering/probe/sitecustomize.py", self.probe)

    def folder(self):
        folder = tempfile.mkdtemp()
        self.addCleanup(shutil.rmtree, folder)
        return Path(folder)

    def listen(self, on_report=lambda: None):
        """The list that reports are added to."""
        reports = []

        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                reports.append(json.loads(self.rfile.readline()))
                on_report()

        server = socketserver.UnixStreamServer(str(self.probe / "agent.sock"), Handler)
        threading.Thread(target=server.serve_forever).start()
        self.addCleanup(server.server_close)
        self.addCleanup(server.shutdown)
        return reports

    def unchanged(self, python, code, *paths):
        """What the program does, which must be the same with the probe as without."""
        plain = run(python, code, *paths)
        self.assertEqual(run(python, code, self.probe, *paths), plain)
        return plain
