"""What a chat does. Everything about turns is in this file."""

import contextlib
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


class Overtaken(Exception):
    """Another message has become the chat's last thread first."""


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
            "INSERT INTO chats VALUES (?, ?, ?, ?, 0)", chat, owner, title[:60], now()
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
        turns = await self._turns(chat)
        return {
            "turns": [
                {"id": turn.id, "thread": turn.tags["thread"], "node": turn.node} for turn in turns
            ],
            "messages": await self._messages(chat),
        }

    async def say(self, owner, chat, text, if_busy):
        """If an answer is under way, ``if_busy`` is "queue", "replace" or "steer"."""
        if if_busy == "steer":
            # A turn that is only prepared may yet be given up.
            for turn in [turn for turn in await self._turns(chat) if turn.state != "prepared"][:1]:
                steer = {"id": f"steer {turn.tags['thread']} {uuid.uuid4().hex}", "text": text}
                if await self.node.send(turn.id, steer, by=owner):
                    await self._add(chat, turn.tags["thread"], "user", text, steer["id"])
                    return
        message = {"id": uuid.uuid4().hex, "text": text}
        await self._ask(owner, chat, [message], "replace" if if_busy == "replace" else "queue")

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
            notice = await self._follow_up(ending.owner, chat, ending.unread)
            if notice is not None:
                thread += 1
                await self._add_questions(chat, thread, ending.unread)
        if notice is not None:
            await self._add(chat, thread, "notice", NOTICES[notice], f"{ending.turn_id} notice")

    async def _follow_up(self, owner, chat, steers):
        """Answer the steers in a thread of their own, or return the notice that says why not.

        This runs once: an ending that a survivor recovers has no unread messages.
        """
        try:
            with contextlib.suppress(NoSuchChat):
                await self._ask(owner, chat, steers, "queue")
        except trioturns.OverBudget:
            return "over_budget"
        except trioturns.Refused:
            return "interrupted"
        return None

    async def _ask(self, owner, chat, questions, if_busy):
        """Add a thread at the end of the chat, and its turn at the end of the chat's queue.

        The two orders must agree, whatever other workers do. So a turn goes ahead only if no
        thread was added while it took its place. Otherwise it gives that up and takes another.
        """
        while rows := await self.database.run("SELECT last_thread FROM chats WHERE id = ?", chat):
            [(last,)] = rows
            thread = max(now(), last + 1)
            with contextlib.suppress(Overtaken):
                async with self._prepare(owner, chat, thread, if_busy):
                    if not await self.database.run(
                        "UPDATE chats SET last_thread = ? "
                        "WHERE id = ? AND last_thread = ? RETURNING 1",
                        *(thread, chat, last),
                    ):
                        raise Overtaken  # If this block raises, no answer begins or is replaced.
                    await self._add_questions(chat, thread, questions)
                return
        raise NoSuchChat

    async def _turns(self, chat):
        turns = await self.node.turns(key=f"chat:{chat}")
        return sorted(turns, key=lambda turn: turn.tags["thread"])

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

    async def _add_questions(self, chat, thread, questions):
        for question in questions:
            await self._add(chat, thread, "user", question["text"], question["id"])

    async def _add(self, chat, thread, role, text, message_id=None):
        """Store a message, or move it on to a later thread."""
        await self.database.run(
            "INSERT INTO messages SELECT ?, id, ?, ?, ?, ? FROM chats WHERE id = ? "
            "ON CONFLICT (id) DO UPDATE SET thread = excluded.thread "
            "WHERE messages.thread < excluded.thread",
            *(message_id or uuid.uuid4().hex, thread, now(), role, text.replace("\0", ""), chat),
        )
