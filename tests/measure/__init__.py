"""Branch coverage, with child processes. ``nox -s coverage`` runs it.

coverage.py measures the test processes. It saves when a process exits, and ours are killed, so
they note their branches with `recorder.py` instead. This joins the two for coverage.py's report.
"""
