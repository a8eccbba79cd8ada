// The page as a whole: the password, trying a photo, and the recent faces.
import { addFaces } from "./adding.js";
import { act, door, names, post, refresh } from "./door.js";
import { showPeople } from "./people.js";
import { button, find, make, say, takeFiles, withName } from "./ui.js";

const REFRESH_MS = 3000;
const WHEN = { weekday: "short", hour: "numeric", minute: "2-digit" };
const cards = new Map(); // the recent faces on the page, by id
let trying;
let keeps;

const kind = (face) => (face.name ? "known" : "unknown");
const title = (face) => face.name || "Unknown";

door.show = (state) => {
  find("main").hidden = false;
  find("#unlock").hidden = true;
  find("#key").value = find("#wrong").textContent = "";
  showPeople(state);
  find("#basis").textContent = state.one_in ? `The door is set to take at most 1 in ${state.one_in} strangers for one of you.` : "";
  find("#keeping").hidden = !state.may_keep;
  // An answer that was already on its way must not take back a tap.
  if (keeps !== state.keeps) find("#keeping input").checked = keeps = state.keeps;
  const none = state.keeps ? "None yet. Faces from the camera appear here." : "Switched off.";
  find("#none-recent").textContent = state.recent.length ? "" : none;
  showRecent(state.recent);
};

function showRecent(faces) {
  for (const [id, card] of cards) {
    if (faces.some((face) => face.id === id)) continue;
    card.remove();
    cards.delete(id);
  }
  for (const face of [...faces].reverse()) {
    if (!cards.has(face.id)) {
      const ask = () => withName("Who is this?", { names: names(), pictures: [face.picture] }, (name) => addFaces([face.id], name));
      const time = make("span", { className: "quiet" }, new Date(face.time * 1000).toLocaleString([], WHEN));
      cards.set(face.id, make("li", {}, make("img", { src: face.picture, alt: "" }), make("b", {}), time, button("Name", ask)));
      find("#recent").prepend(cards.get(face.id));
    }
    Object.assign(cards.get(face.id).querySelector("b"), { className: kind(face), textContent: title(face) });
  }
}

async function tryPhoto([image]) {
  trying?.abort(); // or its slow answer could replace this one's
  const { signal } = (trying = new AbortController());
  const [figure, verdicts] = [find("#tried"), find("#verdicts")];
  figure.hidden = true;
  verdicts.replaceChildren(make("li", {}, `Looking at ${image.name}…`, make("progress", {})));
  try {
    const { picture, faces } = await post("page/try", { image }, signal);
    const number = (index) => (faces.length > 1 ? `${index + 1} ` : "");
    faces.sort((a, b) => a.box[0] - b.box[0]);
    const frames = faces.map((face, index) => {
      const [left, top, right, bottom] = face.box.map((share) => share * 100);
      const frame = make("span", { className: kind(face) }, make("b", {}, number(index)));
      frame.style.inset = `${top}% ${100 - right}% ${100 - bottom}% ${left}%`;
      return frame;
    });
    figure.replaceChildren(make("img", { src: picture, alt: "The photo that you tried" }), ...frames);
    figure.hidden = false;
    const lines = faces.map((face, index) => make("li", {}, number(index), make("b", { className: kind(face) }, title(face))));
    const none = make("li", {}, "No face was found. It must be upright, and not tiny.");
    verdicts.replaceChildren(...(faces.length ? lines : [none]));
  } catch (error) {
    if (!signal.aborted) verdicts.replaceChildren(make("li", {}, `${image.name}: ${error.message}`));
  }
}

// A photo that misses its zone would otherwise replace the page.
for (const name of ["dragover", "drop"]) addEventListener(name, (event) => event.preventDefault());
takeFiles(find("#try"), tryPhoto);
find("#keeping input").onchange = ({ target }) => act(() => post("page/keep", { on: target.checked }).then(refresh));
find("#unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", find("#key").value);
  find("#wrong").textContent = "";
  say("");
  refresh();
};

for (;;) {
  if (!document.hidden && find("#unlock").hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
