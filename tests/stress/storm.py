"""Signals with SA_RESTART, as Go's runtime and profilers send them. Each one cancels a trapped call, which repeats."""

import ctypes
import os
import signal
import struct
import threading
import time

libc = ctypes.CDLL(None, use_errno=True)
SIGEV_THREAD_ID = 4


class Storm:
    """Make it in a job's main thread."""

    def __init__(self, per_second=1000):
        self.interval = 10**9 // per_second
        # Python writes one byte here for each signal.
        self.marks = os.memfd_create("signals")
        os.set_blocking(self.marks, False)
        signal.signal(signal.SIGUSR1, lambda *_: None)
        signal.siginterrupt(signal.SIGUSR1, False)
        signal.set_wakeup_fd(self.marks)

    def enter(self):
        """From now on the calling thread gets the signals."""
        event = struct.pack("Piii44x", 0, signal.SIGUSR1, SIGEV_THREAD_ID, threading.get_native_id())
        timer = ctypes.c_void_p()
        assert libc.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0
        assert libc.timer_settime(timer, 0, struct.pack("4l", 0, self.interval, 0, self.interval), None) == 0

    def signals(self):
        return os.fstat(self.marks).st_size
