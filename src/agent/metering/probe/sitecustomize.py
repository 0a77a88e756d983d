"""migfit's probe: tells the agent the peaks that a framework's own allocator has counted.

Python imports this at start, because its folder is on PYTHONPATH. It imports no framework, starts no GPU
context, prints nothing and raises nothing. Only built-in modules are loaded at start, since `threading`,
`socket` and `typing` would each cost milliseconds.
"""

from __future__ import annotations

import _signal
import _thread
import atexit
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    # For each device: the live peak and, where the framework tells it, the pool's peak, in bytes.
    Peaks = list[tuple[int, int | None]]

FOLDER = os.path.dirname(os.path.abspath(__file__))
POLL_SECONDS = 0.5
PATIENCE_SECONDS = 1.0
PACKAGES = frozenset(["jax", "torch", "paddle", "tensorflow"])
PADDLE_DEVICES = 16
PYTORCH_RESETS = ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats")
FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")

# gevent replaces these, and the probe needs a real thread.
start_thread, new_lock, sleep = _thread.start_new_thread, _thread.allocate_lock, time.sleep


def read_jax() -> Peaks:
    backends = dict(sys.modules["jax._src.xla_bridge"]._backends)
    devices = [device for name in backends if name != "cpu" for device in backends[name].local_devices()]
    stats = [device.memory_stats() for device in devices]
    return [
        (each["peak_bytes_in_use"], each.get("peak_pool_bytes", each.get("pool_bytes"))) for each in stats
    ]


def read_pytorch() -> Peaks:
    cuda = sys.modules["torch.cuda"]
    stats = (
        [cuda.memory_stats(index) for index in range(cuda.device_count())] if cuda.is_initialized() else []
    )
    return [(each["allocated_bytes.all.peak"], each["reserved_bytes.all.peak"]) for each in stats if each]


def read_paddle() -> Peaks:
    core = sys.modules.get("paddle.base.core") or sys.modules["paddle.fluid.core"]
    peak = core.device_memory_stat_peak_value
    return [(peak("Allocated", index), peak("Reserved", index)) for index in range(PADDLE_DEVICES)]


def read_tensorflow() -> Peaks:
    context = sys.modules["tensorflow.python.eager.context"]._context
    # Any question would start a context that is not yet started.
    devices = context.list_logical_devices("GPU") if context._initialized else []
    return [(context.get_memory_info(device.name)["peak"], None) for device in devices]


READERS: dict[str, Callable[[], Peaks]] = {
    "jax": read_jax,
    "pytorch": read_pytorch,
    "paddle": read_paddle,
    "tensorflow": read_tensorflow,
}


def harmless(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        try:
            return function(*args)
        except Exception:  # noqa: BLE001 - no fault of the probe's may reach the program
            return None

    return call


def send(report: dict[str, object]) -> None:
    import _socket
    import json

    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        connection.settimeout(PATIENCE_SECONDS)
        connection.connect(os.path.join(FOLDER, "agent.sock"))
        connection.sendall(json.dumps(report).encode() + b"\n", _socket.MSG_NOSIGNAL)
        # The agent hangs up once it has sampled this process, which must live until then.
        connection.recv(1)
    finally:
        connection.close()


class Probe:
    """Sits on sys.meta_path, where it finds nothing but learns when a framework is imported."""

    def __init__(self) -> None:
        self.peaks: dict[str, tuple[int, int | None]] = {}
        self.was_reset = False
        # For each framework: its latest live peak, and `seen_resets` just before that was read.
        self.latest: dict[str, tuple[int, int]] = {}
        self.seen_resets = 0
        self.wrappers: dict[str, object] = {}
        self.sent: dict[str, object] | None = None
        self.is_wanted = False
        self.is_over = False
        self.stop_signal: Any = None
        self.ended: Any = None
        self.task = ""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in PACKAGES or name.startswith("jax."):
            self.arm()

    @harmless
    def arm(self) -> None:
        # Exit hooks run last first, and one that JAX registers while it loads clears its backends.
        atexit.unregister(self.finish)
        atexit.register(self.finish)
        if not self.is_wanted:
            self.is_wanted = True
            os.register_at_fork(
                before=self.pause, after_in_parent=self.resume, after_in_child=self.start_afresh
            )
            self.resume()

    @harmless
    def resume(self) -> None:
        if self.stop_signal is None and not self.is_over:
            stop_signal, ended = new_lock(), new_lock()
            stop_signal.acquire()
            ended.acquire()
            # A signal that the program blocks would otherwise be delivered to this thread, and end the process.
            blocked = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
            try:
                start_thread(self.poll, (stop_signal, ended))
            finally:
                _signal.pthread_sigmask(_signal.SIG_SETMASK, blocked)
            self.stop_signal, self.ended = stop_signal, ended

    @harmless
    def poll(self, stop_signal: Any, ended: Any) -> None:
        try:
            self.task = harmless(os.readlink)("/proc/thread-self") or ""
            while not stop_signal.acquire(timeout=POLL_SECONDS):
                self.report(False)
        finally:
            ended.release()

    @harmless
    def pause(self) -> None:
        """Ends the thread: Python warns of a fork beside one, and kills one that is in C++ at exit."""
        stop_signal, self.stop_signal = self.stop_signal, None
        if stop_signal is not None:
            stop_signal.release()
            give_up = time.monotonic() + 2 * PATIENCE_SECONDS
            self.ended.acquire(timeout=2 * PATIENCE_SECONDS)
            while self.task and os.path.exists("/proc/" + self.task) and time.monotonic() < give_up:
                sleep(0.0002)
        self.read()

    @harmless
    def start_afresh(self) -> None:
        # A GPU context does not survive a fork, and the counters would be the parent's.
        self.is_over = self.is_over or bool(self.peaks)
        self.resume()
        # multiprocessing ends its children without atexit, but with this.
        sys.modules["threading"]._register_atexit(self.finish)

    @harmless
    def read_before_reset(self, name: str) -> None:
        """Many PyTorch programs reset the peak at every step, which is far more often than it is polled."""
        core = sys.modules["torch._C"]
        reset = getattr(core, name)
        if reset is self.wrappers.get(name):
            return

        def read_and_reset(*args: Any) -> Any:
            harmless(self.read)()
            # Counted on both sides, since the polling thread may read at any moment.
            self.seen_resets += 1
            try:
                return reset(*args)
            finally:
                self.seen_resets += 1

        vars(core)[name] = self.wrappers[name] = read_and_reset

    def read(self) -> None:
        for name in PYTORCH_RESETS:
            self.read_before_reset(name)
        for name, reader in READERS.items() if not self.is_over else ():
            resets = self.seen_resets
            latest, resets_then = self.latest.get(name, (0, resets))
            live, pool = max(harmless(reader)() or [(0, None)], key=lambda peaks: peaks[0])
            live_before, pool_before = self.peaks.get(name, (0, None))
            # A reset that no wrapper saw may have hidden a peak between two readings.
            if 0 < live < latest and (name != "pytorch" or self.seen_resets == resets_then):
                self.was_reset = True
            if live > 0:
                self.latest[name] = (live, resets)
                self.peaks[name] = (max(live, live_before), max(pool or 0, pool_before or 0) or None)

    @harmless
    def report(self, is_last: bool) -> None:
        self.read()
        if self.peaks and not self.is_over:
            # Another framework's memory then counts as lying outside the pool.
            name = max(self.peaks, key=lambda name: self.peaks[name][1] or self.peaks[name][0])
            live, pool = self.peaks[name]
            report: dict[str, object] = {"framework": name, "live": live, "pool": pool, "last": is_last}
            report["exact"] = not self.was_reset and (pool is not None or len(self.peaks) == 1)
            # What the program put into os.environ shows nowhere else.
            report["env"] = {name: os.environ[name][:20] for name in FRACTIONS if name in os.environ}
            if report != self.sent:
                send(report)
                self.sent = report

    @harmless
    def finish(self) -> None:
        self.pause()
        self.report(True)
        self.is_over = True


def import_the_hidden_sitecustomize() -> None:
    """Its errors reach Python's own handler, as they would have."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != FOLDER]
    own = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
        sys.modules["sitecustomize"] = own


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, Probe())
    import_the_hidden_sitecustomize()
