// The legend, the charts' read-outs and the browser of samples. Text enters the page only as text.
"use strict";
const byId = (id) => document.getElementById(id);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const rounded = (x, digits = 4) => (x == null ? "none" : String(Number(x.toPrecision(digits))));

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children.filter(Boolean));
  return element;
}

const legend = all("#legend button");
legend.forEach((button, arm) => {
  const dimOthers = (dim) => all(`.plot > :not(.a${arm})`).forEach((g) => g.classList.toggle("dim", dim));
  button.onpointerenter = () => dimOthers(button.getAttribute("aria-pressed") === "true");
  button.onpointerleave = () => dimOthers(false);
  button.onclick = () => {
    const shown = button.getAttribute("aria-pressed") !== "true";
    button.setAttribute("aria-pressed", shown);
    all(`.plot > .a${arm}`).forEach((g) => g.classList.toggle("off", !shown));
    dimOthers(false);
  };
});

// Values are read back from the drawing, so they are good to a thousandth of the axis.
function readOut(chart, event) {
  const valueAt = (axis, place) => {
    const [low, high, log] = JSON.parse(chart.dataset[axis]);
    const value = low + ((high - low) * place) / 1000;
    return log ? 10 ** value : Math.abs(value) < (high - low) / 1000 ? 0 : value;
  };
  const toPlot = chart.querySelector(".plot").getScreenCTM().inverse();
  const pointer = new DOMPoint(event.clientX, event.clientY).matrixTransform(toPlot);
  const closer = (a, b) => (Math.abs(b.x - pointer.x) < Math.abs(a.x - pointer.x) ? b : a);
  const rows = all(".plot > :not(.off) > polyline:not(.dashed, .trend)", chart)
    .map((line) => ({ arm: line.parentNode.classList[0], point: [...line.points].reduce(closer) }))
    .sort((a, b) => Math.abs(a.point.y - pointer.y) - Math.abs(b.point.y - pointer.y))
    .slice(0, 8)
    .sort((a, b) => a.point.y - b.point.y)
    .map(({ arm, point }) => make(
      "div", `name ${arm}`,
      make("b", "", `≈ ${rounded(valueAt("y", 1000 - point.y), 3)} `),
      make("small", "", `${chart.dataset.along} ${Math.round(valueAt("x", point.x))} `),
      legend[arm.slice(1)]?.textContent,
    ));
  const tip = byId("tip");
  tip.replaceChildren(...rows);
  tip.hidden = !rows.length;
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
}

for (const chart of all(".chart")) {
  chart.onpointermove = (event) => readOut(chart, event);
  chart.onpointerleave = () => (byId("tip").hidden = true);
}

function sampleCard(sample, namesRun) {
  const badge = (text) => {
    const known = ["correct", "abstain", "wrong", "malformed", "failed", "truncated"];
    return make("span", `badge ${known.includes(text) ? text : ""}`, text);
  };
  const turn = ([role, text], own) => make(
    "div", own ? "turn own" : "turn",
    make("small", "", role), make("pre", "", text || make("small", "", "(empty)")),
  );
  const where = [sample.source, "step" in sample && `step ${sample.step}`, sample.example];
  const about = make(
    "div", "about",
    sample.outcome && badge(sample.outcome),
    sample.truncated && badge("truncated"),
    sample.times && make("b", "", `× ${sample.times}`),
    make("b", "", `reward ${rounded(sample.reward)}`),
    ...Object.entries(sample.parts ?? {}).map(([name, x]) => make("small", "", `${name} ${rounded(x)}`)),
    make("small", "where", where.filter(Boolean).join(" · ")),
    namesRun && make("small", `name a${sample.arm}`, sample.run),
  );
  return make(
    "article", "card", about,
    ...sample.turns.map((pair, place) => turn(pair, place === sample.turns.length - 1)),
    ...["answer", "error"].map((key) => sample[key] && turn([key, sample[key]], false)),
  );
}

function browse(runs) {
  const PAGE = 10;
  // Within a step the runs take turns, which puts their answers to one prompt side by side.
  const samples = runs.flatMap(({ label, arm, samples }) => {
    const seen = {};
    const turn = (step) => (seen[step] = (seen[step] ?? 0) + 1);
    return samples.map((sample) => ({ ...sample, run: label, arm, turn: turn(sample.step) }));
  });
  const when = (sample) => sample.step ?? Number.MAX_VALUE;
  samples.sort((a, b) => when(b) - when(a) || a.turn - b.turn);
  const values = {
    run: (s) => [s.run],
    source: (s) => [s.source],
    step: (s) => ("step" in s ? [String(s.step)] : []),
    outcome: (s) => [s.outcome, s.truncated && "truncated"].filter(Boolean),
  };
  const textOf = (s) => [...s.turns.map((t) => t[1]), s.answer, s.example, s.error].join("\n");
  let matches = [];

  function showMore() {
    const shown = byId("list").children.length;
    byId("list").append(...matches.slice(shown, shown + PAGE).map((s) => sampleCard(s, runs.length > 1)));
    byId("more").hidden = shown + PAGE >= matches.length;
  }

  function filter() {
    const text = byId("text").value.toLowerCase();
    const chosen = Object.keys(values).filter((key) => byId(key).selectedIndex);
    matches = samples.filter((s) =>
      chosen.every((key) => values[key](s).includes(byId(key).value)) &&
      (s.lowered ??= textOf(s).toLowerCase()).includes(text));
    byId("count").textContent = `${matches.length} of ${samples.length} samples, the latest first`;
    byId("list").replaceChildren();
    showMore();
  }

  for (const [key, read] of Object.entries(values)) {
    const options = [...new Set(samples.flatMap(read))];
    options.sort(new Intl.Collator("en", { numeric: true }).compare);
    byId(key).append(new Option("all", ""), ...options.map((value) => new Option(value, value)));
    byId(key).parentNode.hidden = !options.length || (key === "run" && options.length < 2);
  }
  byId("filters").oninput = filter;
  byId("more").onclick = showMore;
  filter();
}

if (byId("samples")) browse(JSON.parse(byId("data").textContent));
