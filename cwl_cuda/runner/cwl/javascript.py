"""Evaluating JavaScript in a few Node.js processes that all threads share.

cwl-utils starts a process for each thread, and spins a core while it waits for each answer. This
replaces only that exchange, through its `set_js_engine`. Node.js runs the same program.
"""

import contextlib
import json
import os
import selectors
import subprocess
import threading
import time
from importlib.resources import files
from typing import Any

from cwl_utils import sandboxjs

_MOST_PROCESSES = 4
_CHUNK = 65536


def share_node_processes() -> None:
    """Use the shared processes from now on, unless the program has chosen an engine of its own."""
    if type(sandboxjs.get_js_engine()) is sandboxjs.NodeJSEngine:
        with contextlib.suppress(TypeError):  # a compiled cwl-utils cannot be extended
            sandboxjs.set_js_engine(_PooledEngine())


class _PooledEngine(sandboxjs.NodeJSEngine):
    def __init__(self) -> None:
        super().__init__()
        self._idle: list[subprocess.Popen[str]] = []
        self._room = threading.Semaphore(_MOST_PROCESSES)
        os.register_at_fork(after_in_child=self._idle.clear)

    def exec_js_process(  # type: ignore[override]
        self,
        js_text: str,
        timeout: float = sandboxjs.default_timeout,
        js_console: bool = False,
        context: str | None = None,
        **options: Any,
    ) -> tuple[int, str, str]:
        """Return the exit code, which is -1 after the timeout, and what the script printed."""
        if js_console or context is not None:
            return super().exec_js_process(js_text, timeout, js_console, context, **options)
        with self._room:
            node, answer = self._take(options), None
            try:
                answer = self._ask(node, js_text, time.monotonic() + timeout)
            finally:
                if answer and answer[0] == 0:
                    self._idle.append(node)
                else:  # it may still be working, and its answer must not reach the next caller
                    node.kill()
                    node.wait()
            return answer

    def _take(self, options: dict[str, Any]) -> subprocess.Popen[str]:
        with contextlib.suppress(IndexError):
            while (node := self._idle.pop()).poll() is not None:
                continue
            return node
        program = files("cwl_utils").joinpath("cwlNodeEngine.js").read_text("utf-8")
        return self.new_js_proc(program, **options)

    def _ask(self, node: Any, script: str, deadline: float) -> tuple[int, str, str]:
        unsent = memoryview(f"{json.dumps(script)}\n".encode())
        end = self.process_finished_str.encode()
        received = {node.stdout.fileno(): bytearray(), node.stderr.fileno(): bytearray()}
        os.set_blocking(node.stdin.fileno(), False)
        code = 0
        with selectors.PollSelector() as selector:
            selector.register(node.stdin, selectors.EVENT_WRITE)
            for fd in received:
                selector.register(fd, selectors.EVENT_READ)
            while not (code or all(data.endswith(end) for data in received.values())):
                events = selector.select(max(0, deadline - time.monotonic()))
                code = 0 if events else -1
                for key, _ in events:
                    if key.fd not in received:
                        with contextlib.suppress(BrokenPipeError):  # its outputs end too
                            unsent = unsent[os.write(key.fd, unsent[:_CHUNK]) :]
                        if not unsent:
                            selector.unregister(key.fd)
                    elif chunk := os.read(key.fd, _CHUNK):
                        received[key.fd] += chunk
                    else:
                        code = node.wait() or 1
        out, err = (data.removesuffix(end).removesuffix(b"\n") for data in received.values())
        return code, out.decode(errors="replace"), err.decode(errors="replace")
