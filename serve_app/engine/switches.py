"""Settings of the whole process that an engine needs. A program that uses `LLM` gets its own back afterwards."""

import sys
import threading

import torch

# A step gives up the GIL about ten times. By default a thread that is busy in Python keeps it for 5 ms each time.
_SWITCH_INTERVAL_S = 1e-4


class Switches:
    """They stay set for as long as any engine is open. cuDNN's attention is turned off with the choice of kernels."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders: set[int] = set()
        self._before = _read()

    def hold(self, engine: object) -> None:
        with self._lock:
            if not self._holders:
                self._before = _read()
            self._holders.add(id(engine))
            sys.setswitchinterval(_SWITCH_INTERVAL_S)

    def release(self, engine: object) -> None:
        with self._lock:
            if self._holders == {id(engine)}:
                _write(*self._before)
            self._holders.discard(id(engine))


def _read() -> tuple[float, bool]:
    return sys.getswitchinterval(), torch.backends.cuda.cudnn_sdp_enabled()


def _write(switch_interval_s: float, cudnn_attention: bool) -> None:
    sys.setswitchinterval(switch_interval_s)
    torch.backends.cuda.enable_cudnn_sdp(cudnn_attention)


SWITCHES = Switches()
