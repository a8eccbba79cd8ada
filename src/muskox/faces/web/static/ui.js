// Elements, messages and questions. Names reach the page only as text nodes, so they stay text.
const SHOWN_MS = 12000;
const MOST_NAMES = 12;
let hiding;
let asking = Promise.resolve();

export const find = (selector) => document.querySelector(selector);
export const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
export const isSame = (a, b) => fold(a) === fold(b);
const fold = (name) => name.trim().replace(/\s+/g, " ").toLowerCase().normalize();

export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

export const button = (text, onclick, more) => make("button", { type: "button", onclick, ...more }, text);

export function say(text, undo) {
  const status = find("#status");
  status.hidden = !text;
  status.firstChild.textContent = text;
  Object.assign(find("#undo"), { hidden: !undo, onclick: undo });
  find("#dismiss").onclick = () => say("");
  clearTimeout(hiding);
  hiding = setTimeout(() => (status.hidden = true), SHOWN_MS);
}

// One dialog at a time. `fill` gets the function that answers, and cancelling answers undefined.
function open(title, pictures, fill) {
  const show = (resolve) => {
    const answer = (value) => {
      dialog.close();
      dialog.remove();
      resolve(value);
    };
    const images = pictures.filter(Boolean).map((src) => make("img", { src, alt: "" }));
    const form = make("form", {}, make("h2", {}, title), make("div", { className: "row" }, ...images));
    const dialog = make("dialog", { ariaLabel: title, oncancel: () => answer() }, form);
    dialog.onmousedown = (event) => event.target.closest("input, button") || event.preventDefault(); // keeps the focus
    form.append(...fill(answer, form).filter(Boolean));
    document.body.append(dialog);
    dialog.showModal();
  };
  return (asking = asking.then(() => new Promise(show)));
}

// Cancel has the focus, so that a key pressed for something else agrees to nothing.
export const choose = (title, text, choices, pictures = []) =>
  open(title, pictures, (answer) => [
    make("p", {}, text),
    make(
      "div",
      { className: "choices" },
      ...choices.filter(Boolean).map(([label, value]) => button(label, () => answer(value))),
      button("Cancel", () => answer(), { autofocus: true }),
    ),
  ]);

// A known name only fills the field in. Nothing happens until it is saved.
const askName = (title, { names = [], typed = "", pictures = [], error = "" }) =>
  open(title, pictures, (answer, form) => {
    const properties = { value: typed, maxLength: 200, autocomplete: "off", required: true };
    const input = make("input", { ...properties, id: "new-name", autofocus: true });
    if (names.length > MOST_NAMES) input.setAttribute("list", "names");
    form.onsubmit = (event) => {
      event.preventDefault();
      if (input.value.trim()) answer(input.value.trim());
    };
    const known = names.slice(0, MOST_NAMES).map((name) => button(name, () => (input.value = name)));
    const ends = [make("button", { className: "main" }, "Save"), button("Cancel", () => answer())];
    return [
      make("label", { htmlFor: "new-name" }, "Name"),
      input,
      make("p", { className: "unknown", role: "alert" }, error),
      make("div", { className: "row" }, ...known),
      make("div", { className: "row" }, ...ends),
    ];
  });

// Asks again, with what was typed, until `work` is done with a name or the household gives up.
export async function withName(title, options, work) {
  if (find("dialog")) return;
  for (let typed; (typed = await askName(title, options)); ) {
    try {
      if (await work(typed)) return;
      options = { ...options, typed, error: "" };
    } catch (error) {
      options = { ...options, typed, error: error.message };
    }
  }
}

export function takeFiles(zone, work) {
  const input = zone.querySelector("input");
  const take = (list) => {
    const files = [...list];
    input.value = "";
    zone.classList.remove("over");
    if (files.length) work(files);
  };
  input.onchange = () => take(input.files);
  zone.ondragover = () => zone.classList.add("over");
  zone.ondragleave = () => zone.classList.remove("over");
  zone.ondrop = (event) => take(event.dataTransfer.files);
}
