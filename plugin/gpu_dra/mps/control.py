"""NVIDIA's `nvidia-cuda-mps-control`: the daemon's process, and the commands that it takes."""

import contextlib
import dataclasses
import fcntl
import os
import re
import shutil
import signal
import subprocess
import time
from concurrent import futures

from gpu_cdi import libraries
from gpu_cdi.roots import Root
from gpu_dra import programs
from gpu_dra.deadline import Deadline
from gpu_dra.errors import PassingError, PluginError
from gpu_dra.mps import mounts
from gpu_dra.mps.folder import DaemonFolder, Settings, Wish

_CONTROL = "nvidia-cuda-mps-control"
_PID_FILE = f"{_CONTROL}.pid"
# Short enough for a socket, and open to a server that runs as a client's user.
_HERE = "/proc/self/cwd"
_POLL_SECONDS = 0.01
_QUIT_SECONDS = 2
_TAIL_BYTES = 1000


class BusyError(PassingError):
    """The daemon serves one front end at a time, and any client can run one."""


@dataclasses.dataclass(frozen=True)
class Host:
    driver: Root
    shm_bytes: int | None = None
    can_mount: bool = True


@dataclasses.dataclass(frozen=True)
class Control:
    host: Host
    folder: DaemonFolder

    def start(self, wish: Wish, deadline: Deadline) -> subprocess.Popen[bytes]:
        """Returns once the daemon answers and has its limits. If it raises, none runs."""
        self.stop(None, deadline)  # A supervisor that was killed may have left one.
        self._furnish()
        with futures.ThreadPoolExecutor(1) as own_thread:
            process = own_thread.submit(self._spawn, wish).result()
        try:
            self._await_socket(process, wish, deadline)
            deadline.retry(lambda: self.set_limits(wish.settings, deadline.remaining()))
        except BaseException:
            self.kill(process)
            raise
        return process

    def set_limits(self, settings: Settings, seconds: float) -> None:
        """The daemon ignores a bad command and reports success, so each limit is read back."""
        percentage = settings.thread_percentage or 100
        # By index, as a limit that is set by UUID can be lost without a word.
        limits = {index: mib for index, mib in enumerate(settings.memory_mib) if mib}
        commands = [f"set_default_active_thread_percentage {percentage}"]
        for index, mib in limits.items():
            commands.append(f"set_default_device_pinned_mem_limit {index} {mib}M")
            commands.append(f"get_default_device_pinned_mem_limit {index}")
        answer = self._send(commands, seconds)
        first, *rest = answer.split() or [""]
        is_set = len(rest) == len(limits) and all(map(_is_limit, rest, limits.values()))
        if not (is_set and re.fullmatch(rf"{percentage}(\.0*)?", first)):
            raise PluginError(f"{_CONTROL} did not take the limits: it answered {answer[:200]!r}")

    def stop(self, process: subprocess.Popen[bytes] | None, deadline: Deadline) -> None:
        if self.folder.is_running():
            with contextlib.suppress(PluginError):
                self._send(
                    [f"quit -t {_QUIT_SECONDS - 1}"], min(_QUIT_SECONDS, deadline.remaining())
                )
        if process:
            self.kill(process)
        deadline.wait(self._has_ended, "the MPS daemon and its servers to end")

    def kill(self, process: subprocess.Popen[bytes]) -> None:
        """With its servers, which would keep the GPU from the next daemon's."""
        if process.returncode is None:  # Once it is reaped, its id may be another's.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            try:
                process.wait(_QUIT_SECONDS)
            except subprocess.TimeoutExpired:
                programs.reap_later(process)

    def ending(self, process: subprocess.Popen[bytes]) -> str | None:
        """How the daemon ended, or None if it runs. It leaves the process for `kill` to reap."""
        ended = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended is None:
            return None
        if ended.si_code != os.CLD_EXITED:
            return programs.ending(-ended.si_status, "")
        tail = b""
        with contextlib.suppress(OSError), self.folder.log.open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
            tail = log.read()
        return programs.ending(ended.si_status, tail.decode(errors="replace"))

    def _furnish(self) -> None:
        """A restart keeps `pipe` and `shm`, which running containers have mounted."""
        path, driver = self.folder.path, self.host.driver
        shutil.rmtree(path / "lib", ignore_errors=True)
        for name in ("pipe", "shm", "log", "lib"):
            (path / name).mkdir(exist_ok=True)
        (self.folder.pipe / _PID_FILE).unlink(missing_ok=True)
        # Not the driver's own folder, which may also hold a libc that does not fit this one.
        version = libraries.find_nvml(driver).partition(".so.")[2]
        found = libraries.find_all(driver, version)
        for name, file in {n: lib.path for lib in found for n in (lib.name, *lib.links)}.items():
            if "/" not in name:
                (path / "lib" / name).symlink_to(driver.here(file))
        if self.host.can_mount and not os.path.ismount(self.folder.shm):
            mounts.mount_tmpfs(self.folder.shm, self.host.shm_bytes)

    def _spawn(self, wish: Wish) -> subprocess.Popen[bytes]:
        if self.host.can_mount:
            mounts.use_as_shm(self.folder.shm)
        command = [str(programs.find(self.host.driver, _CONTROL)), "-f"]
        server = programs.find(self.host.driver, "nvidia-cuda-mps-server")
        environment = self._environment() | {
            "PATH": str(server.parent),
            "CUDA_VISIBLE_DEVICES": ",".join(wish.uuids),
        }
        with (
            self.folder.lock.open("w") as lock,
            self.folder.log.open("a") as log,
        ):
            fcntl.flock(lock, fcntl.LOCK_EX)
            return subprocess.Popen(
                [*command, "-M"] if wish.settings.multi_user else command,
                env=environment,
                cwd=self.folder.path,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )

    def _await_socket(
        self, process: subprocess.Popen[bytes], wish: Wish, deadline: Deadline
    ) -> None:
        # It writes this file once it listens.
        while not (self.folder.pipe / _PID_FILE).exists():
            if ending := self.ending(process):
                doubt = " (older drivers have no multiUser)" if wish.settings.multi_user else ""
                raise PluginError(f"{_CONTROL} {ending}{doubt}")
            if not deadline.remaining():
                raise PluginError(f"{_CONTROL} did not start to listen in time")
            time.sleep(_POLL_SECONDS)

    def _send(self, commands: list[str], seconds: float) -> str:
        command, feed = [programs.find(self.host.driver, _CONTROL)], "\n".join([*commands, ""])
        try:
            return programs.run(
                command, self._environment(), seconds, feed=feed, folder=self.folder.path
            )
        except PluginError as error:
            if "Cannot send command" in str(error):
                raise BusyError(f"{error}; end the {_CONTROL} that a client runs") from error
            raise

    def _has_ended(self, seconds: float) -> bool:
        if is_running := self.folder.is_running():
            time.sleep(_POLL_SECONDS)
        return not is_running

    def _environment(self) -> dict[str, str]:
        return {
            "CUDA_MPS_PIPE_DIRECTORY": f"{_HERE}/pipe",
            "CUDA_MPS_LOG_DIRECTORY": f"{_HERE}/log",
            "LD_LIBRARY_PATH": f"{_HERE}/lib",
        }


def _is_limit(answer: str, mib: int) -> bool:
    """From 1 GiB on, it answers in whole GiB."""
    return answer in (f"{mib}M", f"{mib >> 10}G")
