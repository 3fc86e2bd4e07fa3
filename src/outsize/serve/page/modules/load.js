// Draws the bars that show the server's memory and its requests.

import { $, copyOf, setText } from "./dom.js";

const SIZE_UNITS = [
  { name: "TiB", bytes: 1024 ** 4, digits: 2 },
  { name: "GiB", bytes: 1024 ** 3, digits: 2 },
  { name: "MiB", bytes: 1024 ** 2, digits: 0 },
  { name: "KiB", bytes: 1024, digits: 0 },
];

function formatSize(bytes) {
  const unit = SIZE_UNITS.find((unit) => bytes >= unit.bytes);
  if (!unit) return `${bytes} B`;
  return `${(bytes / unit.bytes).toFixed(unit.digits)} ${unit.name}`;
}

function percent(used, limit) {
  return (100 * used) / (limit || 1);
}

function showBars(parent, bars) {
  if (parent.children.length !== bars.length) {
    parent.replaceChildren(...bars.map(() => copyOf("bar")));
  }
  bars.forEach(([name, used, limit, caption], i) => {
    const bar = parent.children[i];
    bar.setAttribute("aria-label", name);
    bar.setAttribute("aria-valuenow", Math.min(used, limit));
    bar.setAttribute("aria-valuemax", limit);
    bar.setAttribute("aria-valuetext", caption);
    bar.classList.toggle("over", used > limit);
    bar.querySelector(".fill").style.width = `${Math.min(100, percent(used, limit))}%`;
    setText(bar.querySelector(".name"), name);
    setText(bar.querySelector(".caption"), caption);
  });
}

/** Shows the figures of `/status`, or hides them if there are none. */
export function showLoad(status) {
  $("load").hidden = !status;
  if (!status) return;
  const { tiers, kv, running, batch, waiting, tokens_per_second: speed } = status;
  setText($("speed"), speed.toFixed(speed < 100 ? 1 : 0));
  const readRate = Math.round(status.bytes_read_per_second);
  setText($("streaming"), readRate ? `Reading ${formatSize(readRate)}/s from disk` : "");

  const tierBars = tiers.map(({ name, used_bytes: used, budget_bytes: budget }) => {
    const label = name === "Disk" ? "Scratch disk" : name;
    return [label, used, budget, `${formatSize(used)} of ${formatSize(budget)}`];
  });
  const kvBar = ["KV cache", kv.used, kv.total, `${Math.round(percent(kv.used, kv.total))}%`];
  showBars($("memory"), [...tierBars, kvBar]);
  // More than the queue's length may wait, while they have places in the batch to go to.
  const places = Math.max(status.queue, waiting);
  showBars($("requests"), [
    ["Running", running, batch, `${running} of ${batch}`],
    ["Waiting", waiting, places, `${waiting} of ${places}`],
  ]);
}
