// Where a device's time went: stacked bars, with the device's own utilization figure as a line.

import { h, update } from "./dom.js";
import { clock, percent } from "./format.js";

const LAYERS = [["sync", "Live"], ["queued", "Queued"], ["others", "Other processes"], ["idle", "Idle"]];

export function deviceChart(past) {
  const utilization = past.device?.startsWith("GPU-") ? "NVML utilization" : "CPU utilization";
  const entries = (point) =>
    [...LAYERS, ["utilization", utilization]].map(([name, label]) =>
      h("li", h(`i.${name}`), label, h("b", percent(point?.[name]))),
    );
  const byStep = new Map(past.points.map((point) => [(point.at - past.start) / past.step_s, point]));

  function onpointermove({ clientX, currentTarget }) {
    const { left, width } = currentTarget.getBoundingClientRect();
    const share = Math.min((clientX - left) / width, 0.999);
    const step = Math.floor(share * past.steps);
    const tip = document.querySelector(".tip") ?? document.body.appendChild(h("div.tip"));
    update(tip, h("strong", clock(past.start + step * past.step_s, { timeStyle: "medium" })), h("ul.legend", entries(byStep.get(step))));
    tip.style.top = `${currentTarget.getBoundingClientRect().top + scrollY}px`;
    tip.style.left = `${clientX + (share > 0.5 ? -tip.offsetWidth - 14 : 14)}px`;
  }

  const ticks = [0, 0.25, 0.5, 0.75, 1].map((share) => h("span", clock(past.start + share * past.steps * past.step_s)));
  const drawing = { viewBox: `0 0 ${past.steps} 100`, preserveAspectRatio: "none", role: "img", "aria-label": "Device time" };
  return h(
    "div.chart",
    h("div.scale", ["100%", "50%", "0"].map((text) => h("span", text))),
    h(
      "svg",
      { ...drawing, onpointermove, onpointerleave: hideTip },
      [0, 50, 100].map((y) => h("line", { x1: 0, x2: past.steps, y1: y, y2: y })),
      [...byStep].map(([step, point]) => h("g", column(step, point))),
      h("path", { d: [...byStep].map(([step, point]) => segment(step, point, byStep.get(step - 1))).join("") }),
    ),
    h("div.ticks", ticks),
    h("ul.legend", entries(past.whole)),
  );
}

function column(step, point) {
  let top = 100;
  return LAYERS.map(([name]) => {
    const height = 100 * (point[name] ?? 0);
    return h(`rect.${name}`, { x: step + 0.08, width: 0.84, y: (top -= height), height });
  });
}

function segment(step, point, before) {
  if (point.utilization === null) return "";
  const joined = (before?.utilization ?? null) !== null;
  return `${joined ? "L" : "M"}${step + 0.5} ${100 - 100 * point.utilization}h0`;
}

const hideTip = () => document.querySelector(".tip")?.remove();
addEventListener("hashchange", hideTip);
