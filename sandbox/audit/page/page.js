"use strict";
// Everything in `data` is hostile. It reaches the page only as text nodes and titles, never as markup or links.
const byId = (id) => document.getElementById(id);
const { rows, runs, before } = JSON.parse(byId("data").textContent);
byId("data").remove();
rows.sort((a, b) => a.time - b.time);

const BARS = 90;
const reached = new Set(before.reached);
const refused = new Set(before.refused);
const narrowed = new Map(); // What clicks have chosen: a name, and [the chip's label, the test].
const callKey = (row) => `${row.run} ${row.call}`;
const calls = new Map(); // Each tool call with all that came of it, in order.
const turns = new Map(); // The latest model turn of each run's agents.
for (const row of rows) {
  if (row.type === "model") {
    turns.set(`${row.run} ${row.agent} ${row.turn}`, row).set(`${row.run} ${row.turn}`, row);
  } else if (row.type === "tool") {
    const model = turns.get(`${row.run} ${row.agent} ${row.turn}`) ?? turns.get(`${row.run} ${row.turn}`);
    row.cause = { tool: row, model, requests: [], changed: [] };
    calls.set(callKey(row), row.cause);
  } else if (row.call && (row.cause = calls.get(callKey(row)))) {
    if (row.host) row.cause.requests.push(row);
    if (row.type === "permission" && row.verdict === "deny") row.cause.denied = row;
    if (row.type === "tool_result") Object.assign(row.cause, { changed: row.changed ?? [], failed: row.failed });
  }
}

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.filter((child) => child));
  return element;
}

function button(className, label, action) {
  return Object.assign(make("button", className, label), { type: "button", onclick: action });
}

const number = (value) => value.toLocaleString("en");
const counted = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const when = (time) => new Date(time).toLocaleString("sv"); // Sweden writes dates as ISO 8601 does.

function size(bytes = 0) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function narrow(name, label, test) {
  narrowed.set(name, [label, test]);
  draw();
}

const link = (name, label, test) => button("link", label, () => narrow(name, `${name}: ${label}`, test));
const hostLink = (host) => link("host", host, (row) => row.host === host);
const runLink = (run) => link("run", runs[run].id, (row) => row.run === run);
const callLink = (cause) => link("call", cause.tool.target, (row) => row.cause === cause);
const lines = (first, second) => make("div", "", first, second && make("small", "", second));

// Only one page of each list is ever in the document, which keeps a large report quick.
function table(id, items, pageSize, columns, empty, first = 0) {
  if (!items.length) return byId(id).replaceChildren(make("p", "note", empty));
  const head = make("tr", "", ...columns.map(([title, , kind]) => make("th", kind, title)));
  const body = items
    .slice(first, first + pageSize)
    .map((item) => make("tr", "", ...columns.map(([, cell, kind]) => make("td", kind, cell(item)))));
  byId(id).replaceChildren(make("table", "", make("thead", "", head), make("tbody", "", ...body)));
  if (items.length <= pageSize) return;
  const last = Math.floor((items.length - 1) / pageSize) * pageSize;
  const moves = { First: 0, Previous: Math.max(0, first - pageSize), Next: Math.min(last, first + pageSize), Last: last };
  const buttons = Object.entries(moves).map(([label, to]) =>
    Object.assign(button("", label, () => table(id, items, pageSize, columns, empty, to)), { disabled: to === first }),
  );
  const place = `${number(first + 1)}–${number(first + body.length)} of ${number(items.length)}`;
  byId(id).append(make("div", "pager", place, ...buttons));
}

function addUp(requests, keysOf) {
  const totals = new Map();
  for (const row of requests) {
    for (const key of keysOf(row)) {
      let total = totals.get(key);
      if (!total) totals.set(key, (total = { key, first: row, count: 0, blocked: 0, sent: 0, received: 0 }));
      total.count += row.count ?? 0;
      if (row.verdict !== "allow") total.blocked += row.count ?? 0;
      total.sent += row.sent ?? 0;
      total.received += row.received ?? 0;
    }
  }
  return [...totals.values()];
}

function drawTimeline(shown) {
  byId("timeline").replaceChildren();
  byId("axis").replaceChildren();
  if (!shown.length) return;
  const from = shown[0].time;
  const step = Math.ceil((shown.at(-1).time - from + 1) / BARS);
  const bars = Array.from({ length: BARS }, () => ({ allow: 0, deny: 0, other: 0 }));
  for (const row of shown) {
    const kind = !row.count ? "other" : row.verdict === "allow" ? "allow" : "deny";
    bars[Math.floor((row.time - from) / step)][kind] += row.count ?? 1;
  }
  const tallest = Math.max(...bars.map((bar) => bar.allow + bar.deny + bar.other));
  bars.forEach((bar, index) => {
    const start = from + index * step;
    const within = (row) => row.time >= start && row.time < start + step;
    const column = button("", "", () => narrow("time", `${when(start)} to ${when(start + step)}`, within));
    column.title = `${when(start)}: ${number(bar.allow)} allowed, ${number(bar.deny)} blocked, ${number(bar.other)} other`;
    for (const [kind, count] of Object.entries(bar)) {
      if (count) column.appendChild(make("i", kind)).style.height = `${(100 * count) / tallest}%`;
    }
    column.disabled = !column.children.length;
    byId("timeline").append(column);
  });
  byId("axis").append(...[0, BARS / 2, BARS].map((index) => make("span", "", when(from + index * step))));
}

function drawNetwork(requests) {
  const hosts = addUp(requests, (row) => [row.host ?? ""]).sort((a, b) => b.sent - a.sent || b.count - a.count);
  // A host that has only ever been refused is news again when it is first reached.
  const isNew = ({ key, count, blocked }) => !reached.has(key) && (count > blocked || !refused.has(key));
  const unseen = hosts.filter(isNew).sort((a, b) => b.first.time - a.first.time);
  const sum = (name) => hosts.reduce((total, host) => total + host[name], 0);
  const figures = {
    Requests: number(sum("count")),
    Blocked: number(sum("blocked")),
    Hosts: number(hosts.length),
    "New hosts": number(unseen.length),
    Sent: size(sum("sent")),
    Received: size(sum("received")),
  };
  byId("figures").replaceChildren(
    ...Object.entries(figures).map(([name, value]) => make("div", "", make("dt", "", name), make("dd", "", value))),
  );
  const host = ["Host", (total) => hostLink(total.first.host ?? "")];
  const count = ["Requests", (total) => number(total.count), "number"];
  const blocked = ["Blocked", (total) => make("span", total.blocked && "deny", number(total.blocked)), "number"];
  const sent = ["Sent", (total) => size(total.sent), "number"];
  const firstSeen = ["First seen", (total) => when(total.first.time), "short"];
  const received = ["Received", (total) => size(total.received), "number"];
  table("hosts", hosts, 8, [host, count, blocked, sent, received], "No requests.");
  table("new", unseen, 5, [host, count, blocked, firstSeen], "None.");

  const refusals = addUp(requests, (row) => (row.verdict === "allow" ? [] : [`${row.host}\n${row.reason}\n${row.fix}`]));
  const why = ["Reason", ({ first }) => lines(first.reason, first.fix && `to allow it: ${first.fix}`)];
  table("refusals", refusals.sort((a, b) => b.count - a.count), 5, [host, why, count], "Nothing was blocked.");

  const uploads = requests.filter((row) => row.sent).sort((a, b) => b.sent - a.sent);
  const request = ["Request", (row) => lines(row.target, when(row.time))];
  const sender = ["Sent by", (row) => (row.cause ? callLink(row.cause) : runLink(row.run))];
  table("uploads", uploads, 5, [request, sender, sent], "Nothing was sent.");

  const uses = addUp(requests, (row) => (row.secrets ?? []).map((name) => `${name}\n${row.host}`));
  const secret = ({ key }) => key.split("\n")[0];
  const secretLink = (use) => link("secret", secret(use), (row) => row.secrets?.includes(secret(use)));
  table("secrets", uses, 5, [["Secret", secretLink], host, count, firstSeen], "No secret was used.");
}

function few(items, show) {
  const rest = items.length > 8 && make("small", "", `and ${number(items.length - 8)} more`);
  return make("div", "", ...items.slice(0, 8).map(show), rest);
}

function drawAgent(shown) {
  byId("agent-section").hidden = !calls.size;
  const causes = [...new Set(shown.map((row) => row.cause))].filter((cause) => cause);
  const traffic = ({ first, count, sent }) =>
    first.verdict === "allow"
      ? lines(first.target, `${counted(count, "request")} to this host, sent ${size(sent)}`)
      : lines(make("span", "deny", first.target), `${number(count)} blocked`);
  const fate = ({ denied, failed }) => (denied || failed) && make("span", "deny", denied ? denied.text : "failed");
  const requests = (cause) => addUp(cause.requests.filter((row) => row.count || row.sent), (row) => [row.verdict + row.host]);
  const columns = [
    ["Model turn", ({ tool, model }) => lines(model?.text ?? `turn ${tool.turn ?? "?"}`, [runs[tool.run].id, tool.agent].join(" "))],
    ["Tool call", (cause) => lines(callLink(cause), fate(cause))],
    ["Requests", (cause) => few(requests(cause), traffic)],
    ["Changed files", (cause) => few(cause.changed, (path) => lines(path))],
  ];
  table("agent", causes, 10, columns, "No tool call matches.");
}

function draw() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter((word) => word);
  const tests = [...narrowed.values()].map(([, test]) => test);
  for (const name of ["verdict", "type"]) {
    const wanted = byId(name).value;
    if (wanted) tests.push((row) => row[name] === wanted);
  }
  const searchable = (row) => (row.lower ??= `${runs[row.run].id} ${row.type} ${row.text}`.toLowerCase());
  const shown = rows.filter((row) => tests.every((test) => test(row)) && words.every((word) => searchable(row).includes(word)));
  byId("chips").replaceChildren(
    ...[...narrowed].map(([name, [label]]) => button("", `✕ ${label}`, () => narrowed.delete(name) && draw())),
  );
  drawTimeline(shown);
  drawNetwork(shown.filter((row) => row.count || row.type === "outcome"));
  drawAgent(shown);
  const label = (row) => (row.type === "network" ? row.verdict : row.type);
  const columns = [
    ["Time", (row) => when(row.time), "short"],
    ["Run", (row) => runLink(row.run), "short"],
    ["Event", (row) => make("span", row.verdict === "deny" && "deny", label(row)), "short"],
    ["Detail", (row) => row.text],
  ];
  table("events", shown, 50, columns, "No event matches.");
}

function drawRuns() {
  const span = rows.length ? `, ${when(rows[0].time)} to ${when(rows.at(-1).time)}` : "";
  const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  byId("scope").append(`${runs.length === 1 ? `Run ${runs[0].id}` : counted(runs.length, "run")}${span} (${zone})`);
  byId("history").append(before.runs ? `in ${counted(before.runs, "earlier run")}` : "there are no earlier records to compare");
  const order = ["tampered", "untrusted", "interrupted", "running", "sound"];
  for (const status of order) {
    const count = runs.filter((run) => run.status === status).length;
    if (count) byId("seals").append(make("span", status, `${counted(count, "record")} ${status}`));
  }
  const worstFirst = [...runs.keys()].sort((a, b) => order.indexOf(runs[a].status) - order.indexOf(runs[b].status));
  const columns = [
    ["Started", (run) => when(runs[run].time), "short"],
    ["Run", runLink, "short"],
    ["Command", (run) => lines(runs[run].command, runs[run].who)],
    ["Record, when this page was made", (run) => lines(make("span", runs[run].status, runs[run].status), runs[run].detail)],
  ];
  table("runs", worstFirst, 10, columns, "No runs in this time.");
}

for (const type of [...new Set(rows.map((row) => row.type))].sort().slice(0, 50)) {
  byId("type").append(new Option(type, type));
}
let typing;
byId("search").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(draw, 120);
};
byId("verdict").onchange = byId("type").onchange = draw;
byId("filters").onsubmit = (event) => event.preventDefault();
byId("filters").onreset = () => {
  narrowed.clear();
  setTimeout(draw);
};
drawRuns();
draw();
