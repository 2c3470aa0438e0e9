// Marking the cards. The browser's storage is the only record of the marks, so every tab has them all.
"use strict";

const byId = (id) => document.getElementById(id);
const cards = [...document.querySelectorAll(".exhibit")];
const viewer = byId("viewer");
const prefix = `depthguard:${document.body.dataset.review}:`;
const placeKey = `depthguard-place:${document.body.dataset.review}`;

let current; // the card that a key acts on
let undoable = []; // the marks since the reviewer last chose a card

// Marks

const markOf = (card) => localStorage.getItem(prefix + card.dataset.file) ?? "";
const markable = () => cards.filter((card) => card.dataset.file && !card.hidden);
const markedFiles = () => Object.keys(localStorage).filter((key) => key.startsWith(prefix)).sort();

function store(card, mark) {
  if (mark) localStorage.setItem(prefix + card.dataset.file, mark);
  else localStorage.removeItem(prefix + card.dataset.file);

  localStorage.setItem(placeKey, card.dataset.file);
  showMarks();
}

function mark(card, value) {
  undoable.push([card, markOf(card)]);
  store(card, value);
}

function undo() {
  const [card, before] = undoable.pop() ?? [current, ""];
  store(card, before);
  goTo(card);
}

function showMarks() {
  for (const button of document.querySelectorAll(".marks button")) {
    const card = button.closest(".exhibit") ?? current;
    button.setAttribute("aria-pressed", Boolean(card) && markOf(card) === button.value);
  }

  const files = new Set(cards.filter((card) => card.dataset.file).map((card) => prefix + card.dataset.file));
  const here = markedFiles().filter((key) => files.has(key)).length;
  const elsewhere = markedFiles().length - here;
  byId("count").textContent = `${here} of ${files.size} marked` + (elsewhere ? `, and ${elsewhere} earlier` : "");
}

// Saving

function copiesFolder() {
  const url = new URL("files", location.href);
  if (url.protocol !== "file:") return document.body.dataset.copies;

  const path = decodeURIComponent(url.pathname);
  return url.host ? `//${url.host}${path}` : path.replace(/^\/([A-Z]:)/i, "$1");
}

function save() {
  // Every path is absolute, so no spreadsheet takes one for a formula.
  const quoted = (text) => `"${text.replaceAll('"', '""')}"`;
  const row = (key) => `${quoted(`${copiesFolder()}/${key.slice(prefix.length)}`)},${localStorage.getItem(key)}\r\n`;

  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufefffile,verdict\r\n", ...markedFiles().map(row)], { type: "text/csv" }));
  link.download = "marks.csv";
  link.click();
}

// The current card

function choose(card) {
  current?.classList.remove("current");
  current = card;
  current?.classList.add("current");
}

function goTo(card) {
  if (!card) return;

  choose(card);
  card.scrollIntoView({ block: "nearest" });
  if (viewer.open) view();
}

function nextUnmarked(card) {
  const all = markable();
  return all.slice(all.indexOf(card) + 1).find((other) => !markOf(other));
}

function isInSight(card) {
  if (!card || card.hidden) return false;

  const { top, bottom } = card.querySelector(".open").getBoundingClientRect();
  const middle = (top + bottom) / 2;
  return middle > byId("marking").getBoundingClientRect().bottom && middle < innerHeight;
}

function followTheScroll() {
  if (viewer.open || isInSight(current)) return;

  const inSight = markable().filter(isInSight);
  choose(inSight.find((card) => !markOf(card)) ?? inSight[0] ?? current);
}

function onKey(event) {
  const key = event.key.toLowerCase();
  const value = { h: "honest", a: "attack" }[key];
  const step = event.target.matches("select, input") ? undefined : { arrowright: 1, arrowleft: -1 }[key];
  const opens = key === "enter" && event.target === document.body;
  if (event.ctrlKey || event.metaKey || event.altKey || !(value || step || opens || key === "u")) return;

  event.preventDefault();
  if (event.repeat && !step) return;

  followTheScroll();
  if (!viewer.open && !isInSight(current)) {
    goTo(markable().includes(current) ? current : markable()[0]);
  } else if (step) {
    undoable = [];
    goTo(markable()[markable().indexOf(current) + step]);
  } else if (value) {
    mark(current, value);
    goTo(nextUnmarked(current));
  } else if (opens) {
    view();
  } else {
    undo();
  }
}

// The original, beside what the model saw

function view() {
  const { original, seen } = current.dataset;
  byId("original").parentElement.parentElement.hidden = !original;
  if (original) byId("original").src = `files/${original}`;

  byId("seen").src = seen ? `files/${seen}` : current.querySelector("img").src;
  byId("reasons").replaceChildren(current.querySelector(".about").cloneNode(true));

  if (!viewer.open) viewer.showModal();
  showMarks();
}

function zoom() {
  byId("original").style.width = `${byId("original").naturalWidth * 2 ** byId("zoom").value}px`;
  byId("zoom-text").textContent = `${100 * 2 ** byId("zoom").value}%`;
}

// Filters. A card that is marked stays until they change, so that a second click meets no other card.

function filter() {
  const [client, label, verdict] = ["client", "class", "verdict"].map((id) => byId(id).value);

  for (const card of cards) {
    card.hidden =
      (client && !JSON.parse(card.dataset.clients).includes(client)) ||
      (label && card.dataset.class !== label) ||
      (verdict && !card.dataset.verdicts.split(" ").includes(verdict)) ||
      (byId("unmarked").checked && Boolean(markOf(card)));
  }

  undoable = [];
  followTheScroll();
}

function onClick(event) {
  const button = event.target.closest(".marks button, button.open");
  if (!button) return;

  choose(button.closest(".exhibit") ?? current);
  undoable = [];

  if (button.matches(".open")) view();
  else mark(current, markOf(current) === button.value ? "" : button.value);
}

if (cards.length) {
  document.addEventListener("keydown", onKey);
  document.addEventListener("click", onClick);
  document.addEventListener("scroll", followTheScroll);
  window.addEventListener("storage", showMarks);
  byId("save").addEventListener("click", save);
  byId("filters").addEventListener("change", filter);
  byId("zoom").addEventListener("input", zoom);
  byId("original").addEventListener("load", zoom);

  history.scrollRestoration = "manual";
  showMarks();

  const last = cards.find((card) => card.dataset.file === localStorage.getItem(placeKey));
  if (last) goTo(markOf(last) ? (nextUnmarked(last) ?? last) : last);
  else choose(nextUnmarked());
}
