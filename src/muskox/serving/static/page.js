const [input, answer, form, key, table, picture] =
  ["#drop input", "#answer", "form", "#key", "table", "img"].map(s => document.querySelector(s));
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const say = (title, detail = "") => answer.replaceChildren(make("b", {textContent: title}), detail);
let photo, latest;

async function send() {
  const body = latest = new FormData();
  body.append("api_key", key.value);
  body.append("image", photo);
  table.replaceChildren();
  say("Looking…");
  const reply = await fetch("predict", {method: "POST", body}).catch(() => null);
  const row = await reply?.json().catch(() => null);
  if (body !== latest) return; // a slow answer must not replace a newer one
  form.hidden = reply?.status !== 401;
  if (!form.hidden) {
    say(key.value ? "That key is wrong" : "This service needs its key");
    return key.select();
  }
  if (!row || row.error) return say("No answer", row?.error ?? "The service cannot be reached. Try again.");
  if (row.unknown) return say("None of these", "The photo is unlike everything that the model was trained on.");
  say(row.class ?? "Not sure", row.unlike ? `Distrust this: the photo is ${row.unlike} than any in training.` : "");
  for (const {class: name, probability: value} of row.top) {
    const cells = [name, make("progress", {value, ariaLabel: name}), `${(100 * value).toFixed(1)}%`];
    const line = table.insertRow();
    for (const content of cells) line.insertCell().append(content);
  }
}

function choose(file) {
  if (!file) return;
  photo = file;
  picture.hidden = true; // and it stays so for a kind that the browser cannot show
  const reader = new FileReader();
  reader.onload = () => { if (file === photo) picture.src = reader.result; };
  if (file.type.startsWith("image/")) reader.readAsDataURL(file);
  send();
}

picture.onload = () => { picture.hidden = false; };
input.onchange = () => { choose(input.files[0]); input.value = ""; };
form.onsubmit = event => { event.preventDefault(); send(); };
document.ondragover = event => event.preventDefault();
document.ondrop = event => { event.preventDefault(); choose(event.dataTransfer.files[0]); };
