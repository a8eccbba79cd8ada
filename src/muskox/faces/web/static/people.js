// The list of people: their photos, and the ways to put a mistake right.
import { cancelUploads } from "./adding.js";
import { API, act, edit, names, post, refresh, undoing } from "./door.js";
import { button, choose, count, find, isSame, make, say, withName } from "./ui.js";

const opened = new Set(); // the names whose photos are shown
let revision;

const others = (name) => names().filter((each) => each !== name);

export function showPeople(state) {
  if (state.revision === revision) return; // rebuilding would take the focus, and the selection
  revision = state.revision;
  const before = new Map([...find("#people").children].map((row) => [row.dataset.name, row]));
  find("#nobody").hidden = state.people.length > 0;
  find("#names").replaceChildren(...names().map((value) => make("option", { value })));
  find("#people").replaceChildren(...state.people.map((p) => makePerson(p, before.get(p.name))));
  find("#warnings").replaceChildren(...makeWarnings(state));
  find("#change").hidden = !state.change;
  find("#change").replaceChildren(
    make("span", { className: "quiet" }, `${state.is_undone ? "Undone" : "Last change"}: ${state.change}`),
    button(state.is_undone ? "Redo" : "Undo", undoing(revision)),
  );
}

function makeWarnings({ people, doubles, one_in: oneIn, is_strict: isStrict }) {
  const warn = (...parts) => make("p", { className: "warning" }, ...parts);
  const found = doubles.map(([name, other]) =>
    warn(`${name} and ${other} look like one person. `, button(`Merge into ${other}`, () => act(() => merge(name, other)))),
  );
  if (people.length && !oneIn)
    found.push(
      warn(
        "For now the door knows little more than these very photos, as it has not learnt how near strangers come. " +
          "Whoever set it up can teach it, with photos of ten or more other people: ",
        make("code", {}, "muskox faces enroll MODEL --strangers FOLDER"),
      ),
    );
  if (isStrict) found.push(warn("These people look much alike to the door, so it is stricter with everyone."));
  return found;
}

function makePerson({ name, photos, waiting }, before) {
  const summary = make(
    "summary",
    {},
    make("b", {}, name),
    waiting && make("span", { className: "unknown" }, `${waiting} to check`),
    make("span", { className: "quiet" }, count(photos, "photo")),
  );
  // The old photos stay until the new ones come, so that the page does not jump.
  const row = make("details", { open: opened.has(name) }, summary, before?.querySelector("div"));
  row.dataset.name = name;
  row.ontoggle = () => {
    if (!row.open) return opened.delete(name);
    opened.add(name);
    act(async () => {
      const { photos } = await post(`${API}photos`, { userid: name });
      row.querySelector("div")?.remove();
      row.append(makeAlbum(name, photos));
    });
  };
  return row;
}

function makeAlbum(name, photos) {
  const selected = () => photos.filter((_, index) => boxes[index].checked);
  const fields = (some) => ({ userid: name, ids: some.map(({ id }) => id).join(" ") });
  const change = (route, some, more) => edit(`photos/${route}`, { ...fields(some), ...more });
  const move = (some) =>
    withName("Whose are these?", { names: others(name), pictures: some.map((p) => p.picture) }, (to) =>
      change("move", some, { to }),
    );
  const actions = [
    button("Move", () => move(selected()), { disabled: true }),
    button("Delete", () => act(() => change("delete", selected())), { disabled: true }),
  ];
  const onchange = () => actions.forEach((action) => (action.disabled = !selected().length));
  const boxes = photos.map((_, index) =>
    make("input", { type: "checkbox", onchange, ariaLabel: `Photo ${index + 1} of ${name}` }),
  );
  const tiles = photos.map(({ picture, set_aside: isAside, looks_like: other }, index) =>
    make(
      "label",
      {},
      picture ? make("img", { src: picture, alt: "" }) : make("span", { className: "blank quiet" }, "No picture"),
      boxes[index],
      (other || isAside) && make("span", { className: "unknown" }, other ? `Like ${other}` : `Unlike ${name}`),
    ),
  );
  const waiting = photos.filter((photo) => photo.set_aside);
  const check = async () => {
    const other = waiting[0].looks_like;
    const some = waiting.filter((photo) => photo.looks_like === other);
    const choices = [
      other && [`No, move to ${other}`, () => change("move", some, { to: other })],
      ["No, delete", () => change("delete", some)],
      [`Yes, it is ${name}`, () => change("confirm", some)],
    ];
    const text = other ? `It looks like ${other}.` : `It does not look like ${name}'s other photos.`;
    await (await choose(`Is this ${name}?`, text, choices, some.map((p) => p.picture)))?.();
  };
  return make(
    "div",
    {},
    waiting.length &&
      make("p", { className: "warning" }, `The door does not use ${count(waiting.length, "photo")} that may be someone else. `, button("Check", () => act(check))),
    make("div", { className: "faces album" }, ...tiles),
    make("p", { className: "line" }, make("span", { className: "quiet" }, "Tap photos to select them."), ...actions),
    make(
      "div",
      { className: "row" },
      button("Rename", () => withName(`Rename ${name}`, { typed: name }, (to) => rename(name, to))),
      others(name).length && button("Merge", () => askMerge(name)),
      button("Remove person", () => act(() => remove(name, photos.length)), { ariaLabel: `Remove ${name}` }),
    ),
  );
}

function rename(name, to) {
  const other = others(name).find((each) => isSame(each, to));
  if (other) return merge(name, other);
  opened.add(to);
  return edit("rename", { userid: name, to });
}

const askMerge = (name) => withName(`Who else is ${name}?`, { names: others(name) }, (to) => merge(name, to));

async function merge(name, to) {
  const text = `${name}'s photos will become ${to}'s.`;
  const isSure = await choose(`Are ${name} and ${to} the same person?`, text, [[`Yes, merge into ${to}`, true]]);
  return isSure && edit("merge", { userid: name, to });
}

async function remove(name, photos) {
  const text = `The door will forget ${name}, their ${count(photos, "photo")} and their recent faces. This cannot be undone. To put a mistake right, move, rename or merge instead.`;
  if (!(await choose(`Remove ${name}?`, text, [["Remove for good", true]]))) return;
  cancelUploads(name);
  await post(`${API}delete`, { userid: name });
  await refresh();
  say(`Removed ${name}.`);
}
