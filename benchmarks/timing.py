"""Times one command."""

import os
import subprocess
import time


def measure(name, command):
    began = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    print(
        f"  {name:14} {time.monotonic() - began:6.1f} s, {usage.ru_utime + usage.ru_stime:6.1f} s "
        f"of CPU, largest process {usage.ru_maxrss / 1024:5.0f} MB, status "
        f"{os.waitstatus_to_exitcode(status)}",
        flush=True,
    )
