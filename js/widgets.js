// The before/after slider, and the inversion's fidelity.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const FAITHFUL_DRIFT = 0.02;
const TEXT_STYLE = "font: 12px sans-serif; color: var(--input-text, #ddd); text-align: center;";

function element(tag, style, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.style.cssText = style;
  made.append(...children);
  return made;
}

function addDisplay(node, name, content, heights) {
  // Neither saved with the graph nor sent to the server.
  node.addDOMWidget(name, name, content, { serialize: false, ...heights }).serialize = false;
}

function onResult(node, key, show) {
  const previous = node.onExecuted;
  node.onExecuted = function (output) {
    previous?.apply(this, arguments);
    if (output?.[key]?.length) show(output[key]);
  };
}

function addSlider(node) {
  const layer = "position: absolute; inset: 0; width: 100%; height: 100%; margin: 0;";
  const after = element("img", `${layer} object-fit: contain;`, { alt: "", className: "isp-after" });
  const before = element("img", `${layer} object-fit: contain;`, { alt: "", className: "isp-before" });
  const line = element("div", "position: absolute; top: 0; bottom: 0; width: 2px; background: #fff;");
  const slider = element("input", `${layer} opacity: 0; cursor: ew-resize;`, {
    type: "range",
    className: "isp-slider",
    ariaLabel: "Before and after",
    step: 0.1,
  });
  const stage = element("div", "position: relative; flex: 1; visibility: hidden;", {}, after, before, line, slider);
  const scores = element("span", "", { className: "isp-scores", textContent: "Run to compare." });
  const next = element("button", "margin-left: 8px; cursor: pointer;", { hidden: true });
  const caption = element("div", `${TEXT_STYLE} padding-top: 4px;`, {}, scores, next);

  slider.oninput = () => {
    before.style.clipPath = `inset(0 ${100 - slider.value}% 0 0)`;
    line.style.left = `${slider.value}%`;
  };
  slider.oninput();

  function show(rows, index) {
    const row = rows[index];
    before.src = api.apiURL(`/view?${new URLSearchParams(row.before)}`);
    after.src = api.apiURL(`/view?${new URLSearchParams(row.after)}`);
    scores.textContent = `style ${row.style.toFixed(2)} · structure ${row.structure.toFixed(2)}`;
    stage.style.visibility = "visible";
    next.hidden = rows.length < 2;
    next.textContent = `${index + 1} of ${rows.length} ›`;
    next.onclick = () => show(rows, (index + 1) % rows.length);
  }

  const content = element("div", "display: flex; flex-direction: column;", {}, stage, caption);
  addDisplay(node, "comparison", content, { getMinHeight: () => 280 });
  onResult(node, "comparisons", (rows) => show(rows, 0));
}

function addFidelity(node) {
  const text = element("div", TEXT_STYLE, { className: "isp-fidelity" });
  addDisplay(node, "fidelity", text, { getMinHeight: () => 36, getMaxHeight: () => 36 });
  onResult(node, "drift", (drifts) => {
    const worst = Math.max(...drifts);
    const verdict = worst < FAITHFUL_DRIFT ? "faithful" : "loose";
    text.textContent = `Inversion: ${verdict} (drift ${(100 * worst).toFixed(2)}%)`;
  });
}

app.registerExtension({
  name: "InstantStylePlus.widgets",
  nodeCreated(node) {
    if (node.comfyClass === "ISPCompare") addSlider(node);
    if (["ISPReNoiseInversion", "ISPRestyle"].includes(node.comfyClass)) addFidelity(node);
  },
});
