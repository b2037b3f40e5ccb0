"""Appended to an installed copy of the package, this notes each new branch on disk at once.

It imports nothing that a keeper does not have. A branch is a pair of line numbers, as coverage.py
has them: a function's first line, negated, stands for its entry and its exit.
"""


def _record_branches(package, folder):
    import opcode
    import os
    import sys

    seen = set()

    def note(*branch):
        if branch not in seen:
            seen.add(branch)
            try:
                with open(os.path.join(folder, str(os.getpid())), "a") as file:
                    file.write("{}\t{}\t{}\n".format(*branch))
            except OSError:  # Some tests run as another user, or out of descriptors.
                pass

    def enter(frame, event, arg):
        code = frame.f_code
        if not code.co_filename.startswith(package):
            return None
        resumed = code.co_code[frame.f_lasti + 1] & 3  # The argument of RESUME.
        last = frame.f_lineno if resumed else -code.co_firstlineno

        def step(frame, event, arg):
            nonlocal last
            if event == "line":
                note(code.co_filename, last, frame.f_lineno)
                last = frame.f_lineno
            elif event == "return" and "RETURN" in opcode.opname[code.co_code[frame.f_lasti]]:
                note(code.co_filename, last, -code.co_firstlineno)
            return step

        return step

    if sys.gettrace() is None:
        sys.settrace(enter)
        if "threading" in sys.modules:
            sys.modules["threading"].settrace(enter)
