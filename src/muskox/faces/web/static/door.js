// Calls to the service, and the last state that it gave.
import { find, say } from "./ui.js";

export const API = "v1/vision/face/";
export const door = { state: { people: [], recent: [] }, show: () => {} };
const TOO_LARGE = "It is too large. Choose a smaller copy, or a screenshot of it.";
const TROUBLE = {
  403: "The door does not accept this page's address. Open the one that it was set up with.",
  408: "Sending took too long. Move nearer to the Wi-Fi, and try again.",
  413: TOO_LARGE,
  503: "The door is busy. Try again in a moment.",
};
let asked = 0;
let shown = 0;

// What was sent is at fault, so sending it again would not help.
export class Refused extends Error {}

export const names = () => door.state.people.map(({ name }) => name);

export async function post(route, fields = {}, signal) {
  if (fields.image?.size > door.state.most_bytes - 4096) throw new Refused(TOO_LARGE);
  const body = new FormData();
  const key = sessionStorage.getItem("key") ?? "";
  for (const [name, value] of Object.entries({ api_key: key, ...fields })) body.append(name, value);
  const reply = await fetch(route, { method: "POST", body, signal }).catch(() => {
    throw new Error("The door cannot be reached. Check the Wi-Fi, and that the door is switched on.");
  });
  if (reply.status === 401) {
    lock(key);
    throw new Error("Type the password first.");
  }
  if (reply.status === 400) throw new Refused((await reply.json()).error);
  if (!reply.ok) throw new Error(TROUBLE[reply.status] ?? "The door has a fault. Tell whoever set it up.");
  return reply.json();
}

function lock(wrongKey) {
  sessionStorage.removeItem("key");
  find("main").hidden = true;
  find("#unlock").hidden = false;
  if (wrongKey) find("#wrong").textContent = "That is not the password.";
  find("#key").focus();
  find("#key").select();
}

export async function refresh() {
  const number = ++asked;
  try {
    const has = door.state.recent.map(({ id }) => id).join(" ");
    const state = await post("page/state", { has });
    if (number < shown) return; // a newer answer came first
    shown = number;
    door.show((door.state = state));
    find("#offline").textContent = "";
  } catch (error) {
    find("#offline").textContent = find("#unlock").hidden ? error.message : "";
  }
}

// Makes a change, and says what happened. It throws if the change was refused.
export async function edit(route, fields) {
  const { message, revision } = await post(API + route, fields);
  const isUndoable = route !== "undo" && revision !== door.state.revision;
  for (const stale of document.querySelectorAll(".upload.done")) stale.remove();
  await refresh();
  say(message, isUndoable && undoing(revision));
  return true;
}

export const undoing = (revision) => async ({ target }) => {
  target.disabled = true; // a second tap would bring the change back
  await act(() => edit("undo", { revision }));
  target.disabled = false;
};

export async function act(work) {
  try {
    await work();
  } catch (error) {
    say(error.message);
    await refresh();
  }
}
