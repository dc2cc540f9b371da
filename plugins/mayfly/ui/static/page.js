// Follows Airflow's theme and time zone, refreshes the page, and cancels and promotes runs. The server renders and escapes all HTML.
"use strict";

const isFramed = parent !== window;
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const chosenParts = {}; // by the id of their box
const byId = (id) => document.getElementById(id);
const isAlive = (run) => [...document.querySelectorAll("[data-live]")].some((each) => each.dataset.live === run);
let timer;

function airflowSetting(name) {
  return (localStorage.getItem(name) ?? "").replaceAll('"', "");
}

function followTheme() {
  const theme = airflowSetting("theme");
  const isDark = isFramed
    ? parent.document.documentElement.classList.contains("dark")
    : theme === "dark" || (theme !== "light" && prefersDark.matches);
  document.documentElement.classList.toggle("dark", isDark);
}

function localizeTimes(root) {
  const timeZone = airflowSetting("timezone") || undefined;
  const inIsoOrder = new Intl.DateTimeFormat("sv", { timeZone, dateStyle: "short", timeStyle: "short" });
  for (const element of root.querySelectorAll("[data-time]")) {
    const text = inIsoOrder.format(new Date(element.dataset.time));
    element.textContent = "day" in element.dataset ? text.slice(0, 10) : text;
  }
}

// A message about a run that is alive goes when that run does.
function tell(text, liveRun = "") {
  byId("news").dataset.run = liveRun;
  byId("news").textContent = text;
  byId("news").hidden = !text;
}

async function fetchMain(url) {
  const main = new DOMParser().parseFromString(await (await fetch(url)).text(), "text/html").querySelector("main");
  if (!main) throw new Error("Airflow gave no page");
  localizeTimes(main);
  labelCells(main);
  return main;
}

// Changes only what differs, so that the focus, the scrolling and the ticks stay.
function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  if (!("part" in old.dataset)) updateChildren(old, [...fresh.childNodes]); // a part is loaded by itself
}

function updateChildren(parent, children) {
  const keyOf = (node) => `${node.nodeName} ${node.id || node.dataset?.cancel || ""}`;
  const wanted = new Set(children.map(keyOf));
  for (const old of [...parent.childNodes]) if (!wanted.has(keyOf(old))) old.remove();
  let next = parent.firstChild;
  for (const fresh of children) {
    let old = next;
    // Only an element with an id is looked for further on, or a new line break would take all before it away.
    while (old && fresh.id && keyOf(old) !== keyOf(fresh)) old = old.nextSibling;
    if (!old || keyOf(old) !== keyOf(fresh)) {
      parent.insertBefore(fresh, next);
      continue;
    }
    while (next !== old) [next] = [next.nextSibling, next.remove()];
    next = old.nextSibling;
    update(old, fresh);
  }
  while (next) [next] = [next.nextSibling, next.remove()];
}

// On a narrow screen each row becomes a list, whose cells need their column's name.
function labelCells(root) {
  for (const table of root.querySelectorAll("table")) {
    const names = [...table.querySelectorAll("th")].map((each) => each.textContent.trim());
    for (const cell of table.querySelectorAll("td")) {
      if (names[cell.cellIndex]) cell.dataset.label = names[cell.cellIndex];
      cell.toggleAttribute("data-empty", !cell.textContent.trim() && !cell.querySelector("svg"));
    }
  }
}

function markChoice(box, url) {
  for (const link of document.querySelectorAll(`[data-into="${box.id}"]`)) {
    link.ariaCurrent = link.getAttribute("href") === url ? "true" : null;
  }
}

async function loadPart(box) {
  const url = chosenParts[box.id] ?? box.dataset.part;
  markChoice(box, url);
  if (!box.hasChildNodes()) box.textContent = "Loading...";
  const main = await fetchMain(url).catch((error) => `This could not be loaded (${error.message}).`);
  if (url !== (chosenParts[box.id] ?? box.dataset.part)) return;
  const old = box.querySelector("pre:not(.patch)");
  const isReadingAbove = old && url === box.shown && old.scrollTop + old.clientHeight < old.scrollHeight - 20;
  const position = isReadingAbove ? old.scrollTop : Number.MAX_SAFE_INTEGER;
  updateChildren(box, [...(main.childNodes ?? [new Text(main)])]);
  box.shown = url;
  markChoice(box, url); // a part can bring its own links
  const log = box.querySelector("pre:not(.patch)");
  if (log) log.scrollTop = Math.min(position, log.scrollHeight);
}

async function fillIn() {
  await Promise.all([...document.querySelectorAll("[data-part]")].map(loadPart));
  refreshLater();
}

function refreshLater() {
  clearTimeout(timer);
  const seconds = document.querySelector("[data-refresh]")?.dataset.refresh;
  const isInTheWay = () => document.hidden || !getSelection().isCollapsed;
  if (seconds) timer = setTimeout(() => (isInTheWay() ? refreshLater() : refresh()), seconds * 1000);
}

async function refresh() {
  const outdated = "Airflow does not answer, so this page may be out of date.";
  const main = await fetchMain(location.href).catch(() => null);
  if (!main) {
    tell(outdated);
    return refreshLater();
  }
  if (byId("news").textContent === outdated) tell("");
  update(document.querySelector("main"), main);
  if (byId("news").dataset.run && !isAlive(byId("news").dataset.run)) tell("");
  await fillIn();
}

async function send(action, run) {
  const headers = { "Content-Type": "application/json", "X-Mayfly": "1" };
  try {
    const answer = await fetch(`${document.body.dataset.base}/${action}`, { method: "POST", headers, body: JSON.stringify({ run }) });
    tell(`${run}: ${(await answer.json()).message}`, isAlive(run) ? run : "");
  } catch {
    return tell(`Airflow gave no answer, so nothing may have happened to ${run}. Try again.`);
  }
  await refresh();
}

function onClick(event) {
  const target = event.target.closest("a, button");
  if (!target || event.ctrlKey || event.metaKey) return;
  if (target.dataset.cancel) {
    byId("confirm-run").textContent = target.dataset.cancel;
    byId("confirm").showModal();
  } else if (target.closest("#confirm")) {
    byId("confirm").close();
    if (target.id === "confirm-yes") send("cancel", byId("confirm-run").textContent);
  } else if (target.dataset.promote) {
    byId("promote-run").textContent = target.dataset.promote;
    byId("confirm-promote").showModal();
  } else if (target.closest("#confirm-promote")) {
    byId("confirm-promote").close();
    if (target.id === "promote-yes") send("promote", byId("promote-run").textContent);
  } else if (target.form?.id === "ticked") {
    // Not by submitting it, which the frame's sandbox may forbid.
    event.preventDefault();
    location.href = `${target.form.action}?${new URLSearchParams(new FormData(target.form))}`;
  } else if (target.dataset.into) {
    event.preventDefault();
    chosenParts[target.dataset.into] = target.getAttribute("href");
    loadPart(byId(target.dataset.into));
  } else if (target.hasAttribute("download") && isFramed) {
    // The frame's sandbox forbids downloads in Airflow 3.3.1, so the parent starts it.
    event.preventDefault();
    Object.assign(parent.document.createElement("a"), { href: target.href, download: "" }).click();
  } else if ("airflow" in target.dataset && isFramed) {
    // The frame's sandbox forbids navigating its parent, so Airflow's own router is told instead.
    event.preventDefault();
    parent.history.pushState(null, "", target.href);
    parent.dispatchEvent(new PopStateEvent("popstate"));
  }
}

followTheme();
prefersDark.addEventListener("change", followTheme);
if (isFramed) new MutationObserver(followTheme).observe(parent.document.documentElement, { attributeFilter: ["class"] });
addEventListener("click", onClick);
addEventListener("DOMContentLoaded", () => {
  localizeTimes(document);
  labelCells(document);
  fillIn();
});
