// Keeps each change in the browser until the server has it on disk.
//
// A change has a key of its own, so tabs never overwrite each other's, and the server ignores one
// that it gets twice.

import { post, Refused, token } from "./server.js";

const PREFIX = `classifier-label:${token.slice(0, 8)}:`;
const changes = new Map(); // from its key to a list of decisions, the oldest first
let sending = null;
let sequence = 0;

function withStorage(use) {
  try {
    use(localStorage);
  } catch {
    // Storage is full or turned off, so the changes last only while this tab is open.
  }
}

withStorage((storage) => {
  for (const key of Object.keys(storage).filter((name) => name.startsWith(PREFIX)).sort()) {
    changes.set(key, JSON.parse(storage.getItem(key)));
  }
});

addEventListener("beforeunload", (event) => {
  let isStored = false;
  withStorage((storage) => (isStored = [...changes.keys()].every((key) => storage.getItem(key))));
  if (changes.size && !isStored) event.preventDefault();
});

// Returns the latest unsent decision about each image, by its id.
export function unsent() {
  return new Map([...changes.values()].flat().map((decision) => [decision.id, decision]));
}

export function add(decisions) {
  const order = String(sequence++).padStart(6, "0");
  const key = `${PREFIX}${Date.now()}-${order}-${Math.random().toString(36).slice(2)}`;
  changes.set(key, decisions);
  withStorage((storage) => storage.setItem(key, JSON.stringify(decisions)));
}

// Forgets the newest unsent change. Returns false if there is none.
export function takeBackLast() {
  const key = [...changes.keys()].at(-1);
  if (key) forget(key);
  return Boolean(key);
}

// Sends the changes in order. `onSaved` gets the decisions of each, and the server's answer.
export function send(onSaved) {
  sending ??= sendAll(onSaved).finally(() => (sending = null));
  return sending;
}

async function sendAll(onSaved) {
  // A map's iterator also visits what is added meanwhile.
  for (const [key, decisions] of changes) {
    let answer;
    try {
      answer = await post("/api/labels", decisions, { "Idempotency-Key": key });
    } catch (error) {
      if (error instanceof Refused) forget(key);
      throw error;
    }
    forget(key);
    onSaved(decisions, answer);
  }
}

function forget(key) {
  changes.delete(key);
  withStorage((storage) => storage.removeItem(key));
}
