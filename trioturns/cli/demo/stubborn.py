"""The demo's default command: three processes that a plain kill would leave running.

All ignore SIGTERM. One leaves the process group, and one also loses its parent.
"""

import os
import signal
import time

READY_FILE = ".trioturns-demo-ready"

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            if os.fork() != 0:
                os._exit(0)
        else:
            os.wait()
            os.close(os.open(READY_FILE, os.O_CREAT | os.O_WRONLY, 0o600))
    time.sleep(120)
