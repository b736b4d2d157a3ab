"""Runs a site's own health check, `--ntp-health-check`."""

import os
import shlex
import shutil
import subprocess
from contextlib import suppress

from megatron_ntp.console import say
from megatron_ntp.errors import UserError

SECONDS_ALLOWED = 60.0
_COULD_NOT_RUN = 126
"""From here on, a shell's status says that the command itself failed, or was killed."""
_LONGEST_CAUSE = 200


class SiteCheck:
    def __init__(self, command: str, gpu: str | None) -> None:
        self._words, self._gpu, self._has_complained = shlex.split(command), gpu, False
        if not shutil.which(self._words[0]):
            raise UserError(f"--ntp-health-check: there is no program {self._words[0]}")

    def problem(self) -> str | None:
        """A check that gives no verdict condemns nobody: it would fail on every node at once."""
        status, words = _COULD_NOT_RUN, []
        with suppress(OSError, subprocess.TimeoutExpired):
            ended = subprocess.run(
                self._words,
                env=os.environ | {"MEGATRON_NTP_GPU": self._gpu or ""},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=SECONDS_ALLOWED,
                errors="replace",
                check=False,
            )
            status, words = ended.returncode, ended.stdout.strip().splitlines()[-1:]
        if 0 < status < _COULD_NOT_RUN:
            return ": ".join([f"the site's health check exits {status}", *words])[:_LONGEST_CAUSE]
        if status and not self._has_complained:
            self._has_complained = True
            say(f"--ntp-health-check did not run to its end on {os.uname().nodename}; going on")
        return None
