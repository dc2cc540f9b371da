// Follows Airflow's theme and time zone, refreshes the page, and cancels runs. The server renders and escapes all HTML.
"use strict";

const isFramed = parent !== window;
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const chosenParts = {}; // by the id of their box
const byId = (id) => document.getElementById(id);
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

function localizeTimes() {
  const timeZone = airflowSetting("timezone") || undefined;
  const inIsoOrder = new Intl.DateTimeFormat("sv", { timeZone, dateStyle: "short", timeStyle: "short" });
  for (const element of document.querySelectorAll("[data-time]")) {
    const text = inIsoOrder.format(new Date(element.dataset.time));
    element.textContent = "day" in element.dataset ? text.slice(0, 10) : text;
  }
}

function tell(text) {
  byId("news").textContent = text;
  byId("news").hidden = !text;
}

async function fetchMain(url) {
  const main = new DOMParser().parseFromString(await (await fetch(url)).text(), "text/html").querySelector("main");
  if (!main) throw new Error("Airflow gave no page");
  return main;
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
  const old = box.querySelector("pre");
  const isReadingAbove = old && url === box.shown && old.scrollTop + old.clientHeight < old.scrollHeight - 20;
  const position = isReadingAbove ? old.scrollTop : Number.MAX_SAFE_INTEGER;
  box.replaceChildren(...(main.childNodes ?? [main]));
  box.shown = url;
  markChoice(box, url); // a part can bring its own links
  const log = box.querySelector("pre");
  if (log) log.scrollTop = Math.min(position, log.scrollHeight);
}

async function fillIn() {
  localizeTimes();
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
  const log = document.querySelector("pre.log");
  const position = log?.scrollTop;
  for (const box of main.querySelectorAll("[data-part]")) {
    const old = byId(box.id); // it keeps its content until the new one has come
    if (old) {
      old.dataset.part = box.dataset.part;
      box.replaceWith(old);
    }
  }
  document.querySelector("main").replaceWith(main);
  if (log) log.scrollTop = position;
  await fillIn();
}

async function cancel(run) {
  const headers = { "Content-Type": "application/json", "X-Mayfly": "1" };
  try {
    const answer = await fetch(`${document.body.dataset.base}/cancel`, { method: "POST", headers, body: JSON.stringify({ run }) });
    tell(`${run}: ${(await answer.json()).message}`);
  } catch {
    return tell(`${run} may not have been cancelled, since Airflow gave no answer. Try again.`);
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
    if (target.id === "confirm-yes") cancel(byId("confirm-run").textContent);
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
addEventListener("DOMContentLoaded", fillIn);
