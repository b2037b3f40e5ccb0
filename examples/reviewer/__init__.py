"""Review the commits of a repository, four at a time. Run: python -m examples.reviewer -h"""
