// Adding faces: the form, its uploads, and the questions about doubtful photos.
import { Refused, door, names, post, refresh, undoing } from "./door.js";
import { button, choose, count, find, isSame, make, say, takeFiles } from "./ui.js";

const FEW = 5; // photos of a person
const uploads = new Set();
let chosen = [];
let queue = Promise.resolve();

const knownAs = (name) => names().find((each) => isSame(each, name)) ?? "";

// It gives what happened, or nothing if a question was cancelled.
export async function addFaces(ids, name, known = knownAs(name)) {
  let faces = ids.map((id) => ({ id, name: known || name }));
  while (faces.length) {
    const answer = await post("page/add", { faces: JSON.stringify(faces), known });
    if (!answer.doubts) return report(answer, ids.length - faces.length);
    const [{ id, looks_like: other }] = answer.doubts;
    const owner = faces.find((face) => face.id === id).name;
    const isAsked = (face) =>
      face.name === owner && answer.doubts.some((d) => d.id === face.id && d.looks_like === other);
    const asked = faces.filter(isAsked);
    const pictures = asked.map((face) => answer.doubts.find((d) => d.id === face.id).picture);
    const choice = await askAbout(pictures, owner, other, asked.length === faces.length);
    if (choice === undefined) return;
    if (choice) asked.forEach((face) => Object.assign(face, choice));
    else faces = faces.filter((face) => !asked.includes(face));
  }
  return "Nothing was added.";
}

function askAbout(pictures, name, other, isAll) {
  const many = pictures.length > 1;
  const [subject, it] = many ? [`These ${pictures.length} photos`, "them"] : ["This photo", "it"];
  const looks = other ? `look${many ? "" : "s"} like ${other}` : `${many ? "do" : "does"} not look like ${name}`;
  const isDouble = other && isAll && !knownAs(name);
  return choose(
    isDouble ? `Are ${name} and ${other} the same person?` : `Is this ${name}?`,
    `${subject} ${looks}.`,
    [
      other && [isDouble ? `Yes, merge into ${other}` : `No, add ${it} to ${other}`, { name: other }],
      !isAll && [`No, leave ${it} out`, null],
      [isDouble ? `No, ${name} is someone else` : `Yes, it is ${name}`, { is_sure: true }],
    ],
    pictures,
  );
}

async function report({ added, repeated, recognised, revision }, leftOut) {
  const lines = added.map(({ name, photos }) => `Added ${count(photos, "photo")} to ${name}.`);
  if (!added.length) lines.push("Nothing was added.");
  if (repeated) lines.push(`${count(repeated, "photo")} ${repeated > 1 ? "were" : "was"} already there.`);
  if (leftOut) lines.push(`Left out ${count(leftOut, "photo")}, as you chose.`);
  if (recognised) lines.push(`The door now knows ${count(recognised, "more recent face")}.`);
  for (const { name, total } of added.filter(({ total }) => total < FEW))
    lines.push(`${name} has only ${count(total, "photo")}, and about ten work well.`);
  await refresh();
  say(lines.join(" "), added.length && undoing(revision));
  return lines.join(" ");
}

class Upload {
  constructor(name, files) {
    Object.assign(this, { name, files, known: knownAs(name), stop: new AbortController() });
    this.row = make("li", { className: "upload" });
    for (const row of find("#uploads").querySelectorAll(".done")) row.remove();
    find("#uploads").append(this.row);
    this.showProgress(`${name}: waiting…`, 0);
    uploads.add(this);
    queue = queue.then(() => this.run());
  }

  showProgress(text, value) {
    this.bar ??= make("progress", { max: this.files.length });
    this.cancelling ??= button("Cancel", () => this.cancel(), { ariaLabel: `Cancel adding to ${this.name}` });
    if (!this.row.firstChild) this.row.append(make("p", { className: "line" }, make("span", {}), this.cancelling), this.bar);
    this.row.querySelector("span").textContent = text;
    this.bar.value = value;
  }

  cancel(text = `Cancelled. Nothing was added to ${this.name}.`) {
    this.stop.abort();
    this.giveBack(text);
  }

  async run() {
    const [ids, notes, { signal }] = [[], [], this.stop];
    try {
      for (const [index, image] of this.files.entries()) {
        signal.throwIfAborted();
        this.showProgress(`${this.name}: photo ${index + 1} of ${this.files.length}…`, index);
        try {
          ids.push((await post("page/upload", { image }, signal)).id);
        } catch (error) {
          if (!(error instanceof Refused)) throw error;
          notes.push(make("p", { className: "quiet" }, `Left out ${image.name}. ${error.message}`));
        }
      }
      signal.throwIfAborted();
      uploads.delete(this);
      this.cancelling.disabled = true;
      this.showProgress(`${this.name}: saving…`, this.files.length);
      if (!ids.length) return this.giveBack(`Nothing was added to ${this.name}.`, notes, []);
      const result = await addFaces(ids, this.name, this.known);
      if (result) this.end(result, notes);
      else this.cancel();
    } catch (error) {
      if (signal.aborted) return;
      await refresh(); // so that another try starts from who is there now
      this.giveBack(error.message);
    } finally {
      if (ids.length) await post("page/discard", { ids: ids.join(" ") }).catch(() => {});
    }
  }

  end(text, notes = []) {
    uploads.delete(this);
    this.row.classList.add("done");
    this.row.replaceChildren(make("p", {}, text), ...notes);
  }

  // The name and photos return to the form or, if that has the next person's, wait here.
  giveBack(text, notes = [], files = this.files) {
    this.end(text, notes);
    if (!find("#name").value && !chosen.length) return fill(this.name, files);
    if (!files.length) return;
    const retry = () => (this.row.remove(), new Upload(this.name, files));
    this.row.classList.remove("done");
    this.row.append(make("div", { className: "row" }, button("Try again", retry), button("Dismiss", () => this.row.remove())));
  }
}

export function cancelUploads(name) {
  for (const upload of uploads) if (isSame(upload.name, name)) upload.cancel();
}

function fill(name, files) {
  chosen = files;
  find("#name").value = name;
  find("#missing").textContent = "";
  find("#clear").hidden = !files.length;
  find("#chosen").textContent = files.length
    ? `${count(files.length, "photo")} chosen. Tap to choose more.`
    : "Choose or drop photos of this person alone. About ten work well.";
}

function submit(event) {
  event.preventDefault();
  const [name, most] = [find("#name").value.trim(), door.state.most_photos];
  const missing =
    (!name && "Type the person's name.") ||
    (!chosen.length && `Choose some photos of ${name}.`) ||
    (chosen.length > most && `Choose up to ${most} photos at a time.`);
  find("#missing").textContent = missing || "";
  if (!name) find("#name").focus();
  if (missing) return;
  new Upload(name, chosen);
  fill("", []);
}

fill("", []);
takeFiles(find("#add .drop"), (files) => fill(find("#name").value, [...chosen, ...files]));
find("#clear").onclick = () => fill(find("#name").value, []);
find("#add").onsubmit = submit;
addEventListener("beforeunload", (event) => uploads.size && event.preventDefault());
