// The server holds the state. This draws it, and follows the answer that is under way.
// All text goes in through textContent or append, so none of it is ever markup.

const $ = (id) => document.getElementById(id);
const currentChat = () => location.hash.slice(1).replace(/\W/g, "");
const STOPPED = "Stopped. The answer was not saved.";
const RECEIPTS = {
  pending: "The stop is saved, but not yet confirmed. If the worker has died, the answer will show as interrupted.",
  unreachable: "The worker can't be reached, so the answer may go on.",
  abandoned: "Stopping is taking longer than it should.",
};

let live = null; // The turn being followed: {id, source, element, refused}.
let stopping = null; // The id of the turn that Stop was last pressed for.
let refreshes = 0;
let sending = Promise.resolve(); // Messages go out one by one, so they keep their order and their chat.

async function request(method, path, body) {
  const response = await fetch(path, { method, body, headers: { "X-Chat": "1" } });
  if (!response.ok) throw Object.assign(new Error(await response.text()), { status: response.status });
  return response.status === 204 ? null : response.json();
}

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function bubble({ role, text }) {
  const made = element("p", "", role);
  made.append(element("span", { user: "You: ", assistant: "Assistant: " }[role] ?? "", "unseen"), text);
  return made;
}

function keepingScroll(change) {
  const log = $("log");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 80;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function forgetStop() {
  if ([STOPPED, ...Object.values(RECEIPTS)].includes($("status").textContent)) $("status").textContent = "";
}

function follow(turn) {
  if (live?.id === turn?.id && !live?.refused) return;
  live?.source.close();
  live?.element.remove();
  live = null;
  if (!turn) return;
  const source = new EventSource(`/turns/${turn.id}/events`);
  const shown = element("p", "", "assistant live");
  shown.setAttribute("aria-hidden", "true"); // A screen reader gets the answer once, whole.
  live = { id: turn.id, source, element: shown };
  source.onmessage = (event) => keepingScroll(() => shown.append(JSON.parse(event.data)));
  source.addEventListener("end", (event) => {
    source.close();
    if (JSON.parse(event.data).status === "stopped") $("status").textContent = STOPPED;
    else forgetStop();
    refresh();
  });
  source.onerror = () => { // It resumes by itself, unless a worker has refused.
    if (source.readyState !== EventSource.CLOSED) return;
    live.refused = true;
    setTimeout(refresh, 500);
  };
}

function drawChats({ chats, tokens, daily_tokens, model }, chat) {
  $("chats").replaceChildren(...chats.map(({ id, title }) => {
    const link = Object.assign(element("a", title), { href: `#${id}` });
    if (id === chat) link.setAttribute("aria-current", "page");
    const item = element("li", "");
    item.append(link);
    return item;
  }));
  $("title").textContent = chats.find(({ id }) => id === chat)?.title ?? "New chat";
  $("delete").hidden = !chat;
  Object.assign($("budget"), { max: daily_tokens, value: tokens });
  $("budget-label").textContent = `${tokens.toLocaleString("en")} of ${daily_tokens.toLocaleString("en")} tokens today`;
  $("model").textContent = `Model: ${model}`;
}

function drawMessages({ messages, turns }) {
  const settled = new Set(messages.filter(({ role }) => role !== "user").map(({ thread }) => thread));
  const turn = turns.find(({ thread }) => !settled.has(thread));
  follow(turn);
  // A receipt is about a live turn, and a dead worker's stream never says that it has ended.
  if (turn?.id !== stopping && Object.values(RECEIPTS).includes($("status").textContent)) forgetStop();
  if (!turn && document.activeElement === $("stop")) $("text").focus();
  $("stop").hidden = $("if-busy").hidden = !turn;
  const wanted = messages.map(bubble);
  if (turn) wanted.splice(messages.findLastIndex(({ thread }) => thread <= turn.thread) + 1, 0, live.element);
  keepingScroll(() => { // What is already there stays, so that it is not announced again.
    const log = $("log");
    const kept = wanted.findIndex((node, index) => !node.isEqualNode(log.children[index]));
    const from = kept < 0 ? wanted.length : kept;
    while (log.children.length > from) log.lastChild.remove();
    log.append(...wanted.slice(from));
  });
}

async function refresh() {
  const chat = currentChat();
  const number = ++refreshes;
  try {
    const [overview, state] = await Promise.all([
      request("GET", "/chats"),
      chat ? request("GET", `/chats/${chat}`) : { messages: [], turns: [] },
    ]);
    if (number !== refreshes) return;
    drawChats(overview, chat);
    drawMessages(state);
  } catch (error) {
    if (number !== refreshes) return;
    if (error.status === 404) location.hash = "";
    else setTimeout(refresh, 1000);
  }
}

function on(id, type, action) {
  $(id).addEventListener(type, async (event) => {
    event.preventDefault();
    $("status").textContent = "";
    try {
      await action();
    } catch (error) {
      $("status").textContent = error.status ? error.message : "The server can't be reached.";
    }
    refresh();
  });
}

on("composer", "submit", async () => {
  const text = $("text").value;
  $("text").value = "";
  const ifBusy = $("composer").elements.if_busy.value;
  let chat = currentChat();
  const sent = sending.then(async () => {
    chat ||= currentChat(); // The message before this one may have made the chat.
    if (!chat) location.hash = chat = (await request("POST", "/chats", text)).id;
    await request("POST", `/chats/${chat}?if_busy=${ifBusy}`, text);
  });
  sending = sent.catch(() => {});
  try {
    await sent;
  } catch (error) {
    $("text").value ||= text; // What could not be sent is not lost.
    throw error;
  }
});

on("stop", "click", async () => {
  stopping = live.id;
  const { state } = await request("POST", `/turns/${stopping}/stop`);
  if (state in RECEIPTS) $("status").textContent = RECEIPTS[state];
});

on("delete", "click", async () => {
  if (!confirm("Delete this chat?")) return;
  await request("DELETE", `/chats/${currentChat()}`);
  location.hash = "";
});

$("text").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    $("composer").requestSubmit();
  }
});
addEventListener("hashchange", forgetStop);
addEventListener("hashchange", refresh);
addEventListener("focus", refresh);
refresh();
