"""Runs a command on a real pseudo-terminal, as a person would."""

import os
import pty
import re
import select
import subprocess
import sys
import termios
from contextlib import suppress

from tests.support.waiting import wait_until

LORAFLEET = [sys.executable, "-m", "lorafleet"]
_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\r")


class Terminal:
    def __init__(self, command, environment):
        self._master, self._slave = pty.openpty()
        termios.tcsetwinsize(self._slave, (24, 80))
        self._received = b""
        self._read_up_to = 0
        inherited = {k: v for k, v in os.environ.items() if k not in ("CI", "COLUMNS", "LINES")}
        # The first terminal that a new session opens becomes the one that controls it.
        attach = ["sh", "-c", 'exec "$@" <>"$0" >&0 2>&0', os.ttyname(self._slave)]
        # Tests that were started in the background would hand down their deafness to Ctrl-C.
        self._child = subprocess.Popen(
            ["env", "--default-signal=INT", *attach, *map(str, command)],
            env=inherited | {"TERM": "xterm", **environment},
            start_new_session=True,
        )

    @property
    def raw(self):
        """All that it has written, with its escape codes."""
        with suppress(OSError):
            while select.select([self._master], [], [], 0)[0]:
                self._received += os.read(self._master, 65536)
        return self._received.decode(errors="replace")

    @property
    def text(self):
        return _CODES.sub("", self.raw)

    def expect(self, text):
        """Wait for text that comes after what was last expected."""
        try:
            wait_until(lambda: text in self.text[self._read_up_to :], 60)
        except AssertionError:
            raise AssertionError(f"{text!r} never came:\n{self.text}") from None
        self._read_up_to = self.text.index(text, self._read_up_to) + len(text)

    def type(self, keys):
        os.write(self._master, keys.encode())

    def wait(self):
        """Its exit status. It reads meanwhile, or a full terminal would hold the command up."""
        wait_until(lambda: (self.raw, self._child.poll())[1] is not None, 60)
        return self._child.returncode

    def close(self):
        self._child.kill()
        self._child.wait()
        os.close(self._master)
        os.close(self._slave)
