"""Notes a SIGTERM, for the training loop to act on where its state is whole."""

from __future__ import annotations

import os
import signal
import threading
from types import FrameType
from typing import Any

from tensorkeep.errors import UsageError


class Termination:
    def __init__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise UsageError("only the main thread can handle SIGTERM")
        self.requested = False
        self._owner = os.getpid()
        self._before: Any = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
        signal.signal(signal.SIGTERM, self._note)

    def close(self) -> None:
        """Put the earlier handler back, and let it have a signal that nobody has acted on."""
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) == self._note:
            signal.signal(signal.SIGTERM, self._before)
            if self.requested:
                signal.raise_signal(signal.SIGTERM)

    def _note(self, _: int, __: FrameType | None) -> None:
        self.requested = True
        if os.getpid() != self._owner:  # a forked worker has no loop that would notice
            self.close()
