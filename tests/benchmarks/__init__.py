"""Side-by-side measurements. Run them with: nox -s bench -- [GROUP ...]"""
