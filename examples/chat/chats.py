"""What a chat does. Everything about turns is in this file."""

import datetime
import time
import uuid

import trioturns

NOTICES = {
    "deadline": "The answer took too long, and was stopped.",
    "over_budget": "This answer would pass your daily budget.",
    "interrupted": "The answer was interrupted. Please ask again.",
}
# A turn that never started has no notice of its own, but here a question is waiting for it.
# The other reasons are the user's own doing.
NEVER_STARTED = {
    "deadline": "deadline",
    "over_budget": "over_budget",
    "shutdown": "interrupted",
    "lost": "interrupted",
}


class NoSuchChat(LookupError):
    pass


def now():
    return time.time_ns() // 1000


class Chats:
    node: trioturns.Node

    def __init__(self, database, model, timeout, daily_tokens):
        self.database = database
        self.model = model
        self._timeout = timeout
        self._daily_tokens = daily_tokens

    async def create(self, owner, title):
        chat = uuid.uuid4().hex
        await self.database.run(
            "INSERT INTO chats VALUES (?, ?, ?, ?)", chat, owner, title[:60], now()
        )
        return chat

    async def owns(self, owner, chat):
        return bool(
            await self.database.run("SELECT 1 FROM chats WHERE id = ? AND owner = ?", chat, owner)
        )

    async def overview(self, owner):
        chats = await self.database.run(
            "SELECT id, title FROM chats WHERE owner = ? ORDER BY created DESC", owner
        )
        midnight = datetime.datetime.now(datetime.UTC).replace(
            hour=0, minute=0, second=0, microsecond=0
        )
        usage = await self.node.usage(owner=owner, since=midnight)
        return {
            "chats": [{"id": chat, "title": title} for chat, title in chats],
            "tokens": usage.input_tokens + usage.output_tokens,
            "daily_tokens": self._daily_tokens,
            "model": self.model.name,
        }

    async def state(self, chat):
        # Turns first: one that ends in between then shows in both, and never in neither.
        turns = await self.node.turns(key=f"chat:{chat}")
        return {
            "turns": [
                {"id": turn.id, "thread": turn.tags["thread"], "node": turn.node} for turn in turns
            ],
            "messages": await self._messages(chat),
        }

    async def say(self, owner, chat, text, if_busy):
        """If an answer is under way, ``if_busy`` is "queue", "replace" or "steer"."""
        if if_busy == "steer":
            for turn in (await self.node.turns(key=f"chat:{chat}"))[:1]:
                steer = {"id": f"steer {turn.tags['thread']} {uuid.uuid4().hex}", "text": text}
                if await self.node.send(turn.id, steer, by=owner):
                    await self._add(chat, turn.tags["thread"], "user", text, steer["id"])
                    return
        thread = now()
        async with self._prepare(
            owner, chat, thread, "replace" if if_busy == "replace" else "queue"
        ):
            if not await self._add(chat, thread, "user", text):
                raise NoSuchChat  # It was just deleted. If this block raises, no answer begins.

    async def delete(self, owner, chat):
        await self.database.run("DELETE FROM chats WHERE id = ?", chat)
        await self.node.stop_key(f"chat:{chat}", reason="gone", by=owner)

    async def on_end(self, ending):
        """This runs at least once for each turn, here or on a survivor, so it is idempotent."""
        chat, thread = ending.tags["chat"], ending.tags["thread"]
        notice = ending.notice
        if ending.status == "never_started":
            notice = NEVER_STARTED.get(ending.reason)
        elif ending.unread and ending.status == "completed":  # They came too late to steer.
            thread += 1
            try:
                await self._follow_up(ending.owner, chat, thread, ending.unread)
            except trioturns.OverBudget:
                notice = "over_budget"
            except trioturns.Refused:
                notice = "interrupted"
        if notice is not None:
            await self._add(chat, thread, "notice", NOTICES[notice], f"{ending.turn_id} notice")

    async def _follow_up(self, owner, chat, thread, steers):
        """Move the steers to a thread of their own, and answer that, unless this has been done."""
        moved = [
            await self._add(chat, thread, "user", steer["text"], steer["id"]) for steer in steers
        ]
        if any(moved):
            async with self._prepare(owner, chat, thread, "queue"):
                pass

    def _prepare(self, owner, chat, thread, if_busy):
        return self.node.prepare_turn(
            self._answer,
            chat,
            thread,
            keys=[f"chat:{chat}"],
            if_busy=if_busy,
            lane="model",
            owner=owner,
            tags={"chat": chat, "thread": thread},
            timeout=self._timeout,
        )

    async def _answer(self, chat, thread):
        rows = await self.database.run(
            "SELECT role, body FROM messages WHERE chat = ? AND thread <= ? "
            "AND role <> 'notice' AND id NOT LIKE ? ORDER BY thread, created",
            *(chat, thread, f"steer {thread} %"),  # This turn's steers come through its inbox.
        )
        history = [{"role": role, "content": text} for role, text in rows]
        answer = ""
        while True:
            text, steers = await self._stream_until_steered(history)
            answer += text
            if not steers:
                break
            history += [
                {"role": "assistant", "content": text},
                {"role": "user", "content": "\n".join(steer["text"] for steer in steers)},
            ]
            answer += "\n\n"
            trioturns.emit("\n\n")
        async with trioturns.commit():  # A stopped answer is never stored.
            await self._add(chat, thread, "assistant", answer)

    async def _stream_until_steered(self, history):
        text = ""
        async with self.model.stream(history, max_tokens=1000) as stream:
            async for piece in stream:
                text += piece
                trioturns.emit(piece)
                if steers := trioturns.inbox():
                    return text, steers
        return text, trioturns.inbox()

    async def _messages(self, chat):
        rows = await self.database.run(
            "SELECT thread, role, body FROM messages WHERE chat = ? ORDER BY thread, created", chat
        )
        return [{"thread": thread, "role": role, "text": text} for thread, role, text in rows]

    async def _add(self, chat, thread, role, text, message_id=None):
        """Store a message, or move it on to a later thread. Return whether anything changed."""
        changed = await self.database.run(
            "INSERT INTO messages SELECT ?, id, ?, ?, ?, ? FROM chats WHERE id = ? "
            "ON CONFLICT (id) DO UPDATE SET thread = excluded.thread "
            "WHERE messages.thread < excluded.thread RETURNING 1",
            *(message_id or uuid.uuid4().hex, thread, now(), role, text.replace("\0", ""), chat),
        )
        return bool(changed)
