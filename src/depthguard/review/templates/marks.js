// Marks on the gallery. The browser keeps each under its file's path, so they outlast a reload.
"use strict";

const exhibits = [...document.querySelectorAll(".exhibit[data-file]")];
const verdictOfKey = { h: "honest", a: "attack", u: "" };
const stepOfKey = { ArrowRight: 1, ArrowLeft: -1 };

const storageKey = (exhibit) => `depthguard:${exhibit.dataset.file}`;
const marked = () => exhibits.filter((exhibit) => exhibit.dataset.verdict);

function show(exhibit, verdict) {
  exhibit.dataset.verdict = verdict;
  for (const button of exhibit.querySelectorAll("button")) {
    button.setAttribute("aria-pressed", button.value === verdict);
  }

  document.getElementById("count").textContent = `${marked().length} of ${exhibits.length} marked`;
}

function mark(exhibit, verdict) {
  // A file that is shown twice has one mark.
  for (const twin of exhibits.filter((other) => other.dataset.file === exhibit.dataset.file)) {
    show(twin, verdict);
  }

  localStorage.setItem(storageKey(exhibit), verdict);
}

function save() {
  // Every path is absolute, so no spreadsheet takes one for a formula.
  const quoted = (text) => `"${text.replaceAll('"', '""')}"`;
  const rows = marked().map((exhibit) => `${quoted(exhibit.dataset.file)},${exhibit.dataset.verdict}\r\n`);

  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufefffile,verdict\r\n", ...rows], { type: "text/csv" }));
  link.download = "marks.csv";
  link.click();
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;

  const index = exhibits.indexOf(document.activeElement.closest(".exhibit"));
  const verdict = verdictOfKey[event.key.toLowerCase()];
  const step = stepOfKey[event.key];
  if (verdict === undefined && step === undefined) return;

  event.preventDefault();
  if (index < 0) {
    exhibits[0].focus();
    return;
  }

  exhibits[index + (step ?? (verdict ? 1 : 0))]?.focus();
  if (verdict !== undefined) mark(exhibits[index], verdict);
}

if (exhibits.length) {
  document.getElementById("marking").hidden = false;
  document.getElementById("save").addEventListener("click", save);
  document.addEventListener("keydown", onKey);

  for (const exhibit of exhibits) {
    for (const button of exhibit.querySelectorAll("button")) {
      button.addEventListener("click", () => {
        mark(exhibit, exhibit.dataset.verdict === button.value ? "" : button.value);
      });
    }
  }

  for (const exhibit of exhibits) show(exhibit, localStorage.getItem(storageKey(exhibit)) ?? "");
}
