"""One review: a worktree, the checks, a model call, and a verdict that is whole or absent."""

import hashlib
import json
import shlex
from pathlib import Path

import attrs

import trioturns
from trioturns import git
from trioturns.model import Model

INSTRUCTIONS = "Review this commit. Begin with APPROVE or REJECT, and then give your reasons."
MAX_DIFF = 12_000


@attrs.frozen
class Reviewer:
    repo: Path
    model: Model
    base_url: str | None
    checks: tuple[tuple[str, ...], ...]
    check_timeout: float
    out: Path

    def verdict_file(self, commit):
        """The verdicts are the cache too, so another server, model or check means another file."""
        settings = json.dumps([self.base_url, self.model.name, self.checks]).encode()
        return self.out / f"{commit}.{hashlib.sha256(settings).hexdigest()[:8]}.json"

    async def review(self, commit):
        path = self.verdict_file(commit)
        if path.exists():  # Another run has finished it while this one waited for the key.
            return json.loads(path.read_text())
        tree = await git.worktree(self.repo, commit)
        diff = await git.run(
            "show", "--stat", "--patch", "--no-ext-diff", "--no-textconv", cwd=tree
        )
        checks = [await self._check(argv, tree) for argv in self.checks]
        prompt = f"{INSTRUCTIONS}\n\n{diff[:MAX_DIFF]}\n\nChecks: {json.dumps(checks)}"
        reply = await self.model.complete([{"role": "user", "content": prompt}], max_tokens=400)
        verdict = {
            "commit": commit,
            "verdict": _verdict(reply.text, checks),
            "checks": checks,
            "diff_truncated": len(diff) > MAX_DIFF,
            "model": self.model.name,
            "review": reply.text,
        }
        async with trioturns.commit():
            await trioturns.run_in_thread(_write, path, verdict)
        return verdict

    async def _check(self, argv, tree):
        """A check that can't start or times out says nothing of the commit, so it raises."""
        done = await trioturns.run_command(argv, cwd=tree, check=False, timeout=self.check_timeout)
        passed, output = done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")
        return {"command": shlex.join(argv), "passed": passed, "output": output[-1000:]}


def _verdict(text, checks):
    if not all(check["passed"] for check in checks):
        return "reject"
    opening = text.lstrip("*#_ \n").lower()
    return next((word for word in ("approve", "reject") if opening.startswith(word)), "unclear")


def _write(path, verdict):
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(verdict, indent=2) + "\n")
    draft.replace(path)
