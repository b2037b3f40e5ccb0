"""The keeper: a small process that runs one command at a time, and outlives its whole tree.

It runs as the top-level package ``keeper`` under ``python -I -S``. To start fast it imports
little, and nothing from outside the standard library.

Messages are marshalled tuples, each behind its length. To the keeper:

``("run", argv, env, cwd, stdin, max_output, grace)``
    With descriptors attached, those become the command's 0, 1, 2 and so on. With none, the
    keeper feeds it ``stdin`` and captures its output.
``("end", seconds)``
    Terminate the tree now, and kill it after this long.

From the keeper: ``("ready", pipes)`` once. Then, for each command,
``("failed", pipes, errno, culprit)``, or ``("started", pid)``, any output, and then
``("done", pipes, returncode, truncated, killed, reusable)``, which is sent only when the tree is
gone. ``pipes`` are the inodes for the next command's output. Output is not marshalled: it follows
one byte, which is 1 for stdout and 0 for stderr.
"""

HEADER_SIZE = 8

#: The least time between SIGTERM and SIGKILL.
MOMENT = 0.1
