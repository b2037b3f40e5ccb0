import importlib
import json
import pathlib
import sys

import attrs
import trio

from .harness import RESULTS

GROUPS = ["core", "work", "stores", "remote", "models", "workload", "breadth"]


def main(groups):
    if unknown := set(groups) - set(GROUPS):
        sys.exit(f"no such group: {', '.join(unknown)}. The groups are {', '.join(GROUPS)}.")
    (out := pathlib.Path("build/benchmarks")).mkdir(parents=True, exist_ok=True)
    for group in groups:
        print(
            f"\n{group}\n\n| measure | trioturns | beside | ratio | target |\n|---|---|---|---|---|"
        )
        RESULTS.clear()
        trio.run(importlib.import_module(f"{__package__}.{group}").main)
        (out / f"{group}.json").write_text(json.dumps(list(map(attrs.asdict, RESULTS)), indent=1))


if __name__ == "__main__":
    main(sys.argv[1:] or GROUPS)
