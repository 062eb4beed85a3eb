"use strict";
// Names reach the page only as text nodes and attribute values, never as markup.

const report = JSON.parse(document.getElementById("data").textContent);
const runs = report.runs;
const several = runs.length > 1;
const COLOURS = ["#3b7ddd", "#e8772e", "#2ca470", "#c754a8", "#8a6be0", "#c9a216", "#1fa8bd", "#dc4c4c"];
const PHASES = {
  data: "#e0a526", compute: "#3b7ddd", waiting: "#dc4c4c", exchange: "#8a6be0",
  update: "#2ca470", saving: "#1fa8bd", other: "#9aa3b2",
};
runs.forEach((run, i) => (run.colour = COLOURS[i] ?? `hsl(${(i * 137.5) % 360} 55% 52%)`));

// ---- Elements and text

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(2).filter((child) => child || child === 0));
  return node;
}
const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const sum = (values) => values.reduce((a, b) => a + b, 0);
const least = (values) => values.reduce((a, b) => Math.min(a, b));
const largest = (values) => values.reduce((a, b) => Math.max(a, b));
const whole = (value) => Math.round(value).toLocaleString("en-US");
const percent = (share) => `${Math.round(share * 100)}%`;
const date = (seconds) =>
  new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
const dot = (colour) => html("span", { class: "dot", style: `background: ${colour}` });
const named = (run) => html("span", { class: "run", title: run.name }, dot(run.colour), run.name);
const faint = (...children) => html("span", { class: "faint" }, children);

function figure(value, digits = 4) {
  if (value === null) return "NaN";
  if (value === undefined) return "–";
  const size = Math.abs(value);
  if (size >= 1e9 || (size && size < 1e-3)) return Number(value.toPrecision(digits)).toExponential();
  return size >= 1000 ? whole(value) : String(Number(value.toPrecision(digits)));
}

function brief(value) {
  for (const [unit, size] of [["G", 1e9], ["M", 1e6], ["k", 1e3]]) {
    const scaled = Math.abs(value) / size;
    if (scaled >= 1 && scaled < 1000) return Number((value / size).toPrecision(5)) + unit;
  }
  return figure(value, 7);
}

function duration(seconds) {
  if (seconds < 59.5) return `${seconds.toFixed(seconds < 9.95 ? 1 : 0)} s`;
  const rounded = Math.round(seconds), minutes = Math.floor(rounded / 60);
  if (minutes < 60) return `${minutes} min ${rounded % 60} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

function table(heads, rows) {
  const line = (tag, cells) => html("tr", {}, cells.map((cell) => html(tag, {}, cell)));
  const lines = [line("th", heads), ...rows.map((cells) => line("td", cells))];
  return html("div", { class: "card scroll" }, html("table", { class: "list" }, lines));
}

const titled = (title, ...controls) => html("div", { class: "top" }, html("h3", {}, title), controls);

// ---- Charts

function ticks(low, high, count) {
  const rough = (high - low) / count, power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => (first + i) * gap);
}

function logTicks(low, high) {
  const decades = Math.log10(high / low);
  if (decades < 1) return ticks(low, high, 5);
  const found = [], stride = Math.ceil(decades / 6);
  for (let power = Math.floor(Math.log10(low)); 10 ** power <= high; power += stride)
    found.push(...(decades < 2.5 ? [1, 2, 5] : [1]).map((factor) => factor * 10 ** power));
  return found.filter((tick) => tick >= low && tick <= high);
}

// Runs of points with a value. A NaN breaks the line.
function pieces(points) {
  const found = [[]];
  for (const point of points) point[1] === null ? found.push([]) : found.at(-1).push(point);
  return found.filter((piece) => piece.length);
}

const valuesOf = (series) =>
  series.flatMap((each) => each.points.flatMap((point) => point.slice(1))).filter((y) => y !== null);

// Each of `series` has a `run`, `points` of [x, y] or [x, mean, least, largest], and `resumes`.
function drawing(series, axis, width, height, logarithmic) {
  const values = valuesOf(series);
  if (!values.length)
    return { node: svg("svg", {}, svg("text", { x: 0, y: 20 }, "Every value is NaN or infinite.")) };
  const forth = logarithmic ? Math.log10 : (y) => y, back = logarithmic ? (y) => 10 ** y : (y) => y;
  let low = axis.fromZero ? 0 : forth(least(values)), high = forth(largest(values));
  const margin = (high - low) * 0.06 || Math.abs(high) * 0.1 || 1;
  low -= axis.fromZero ? 0 : margin;
  high += margin;
  const yTicks = logarithmic ? logTicks(back(low), back(high)) : ticks(low, high, 6);
  const left = 12 + 7 * largest([2, ...yTicks.map((tick) => brief(tick).length)]);
  const right = width - 14, bottom = height - 22;
  const end = largest(series.flatMap((each) => each.points.map((point) => point[0]))) || 1;
  const x = (value) => (left + (value / end) * (right - left)).toFixed(1);
  const y = (value) => (bottom - ((forth(value) - low) / (high - low)) * (bottom - 4)).toFixed(1);
  const upright = (at, more) => svg("line", { x1: x(at), x2: x(at), y1: 4, y2: bottom, ...more });
  const path = (points, column) => points.map((p) => `${x(p[0])},${y(p[column] ?? p[1])}`).join(" ");

  const node = svg("svg", {},
    yTicks.map((tick) => [
      svg("line", { class: "rule", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
      svg("text", { x: left - 6, y: +y(tick) + 4, "text-anchor": "end" }, brief(tick)),
    ]),
    axis.ticks(end, Math.max(2, (right - left) / 55)).map(([at, label]) =>
      svg("text", { x: x(at), y: height - 5, "text-anchor": "middle" }, label)));
  for (const { run, points, resumes } of series) {
    for (const at of resumes.filter((each) => each <= end))
      node.append(upright(at, { class: "resume", stroke: run.colour }));
    for (const piece of pieces(points)) {
      if (piece.some((point) => point.length > 2)) {
        const outline = `${path(piece, 2)} ${path([...piece].reverse(), 3)}`;
        const paint = { fill: run.colour, stroke: run.colour };
        node.append(svg("polygon", { class: "band", ...paint, points: outline }));
      }
      node.append(svg("polyline", { class: "curve", stroke: run.colour, points: path(piece, 1) }));
      if (points.length <= 24 || piece.length === 1)
        for (const [at, value] of piece)
          node.append(svg("circle", { cx: x(at), cy: y(value), r: 2.6, fill: run.colour }));
    }
  }
  return { node, upright, xAt: (offset) => ((offset - left) / (right - left)) * end };
}

function chart(title, series, axis) {
  const plot = html("div", { class: "plot", role: "img", "aria-label": title });
  const readout = html("div", { class: "legend readout" });
  const toggle = html("input", { type: "checkbox" });
  const values = valuesOf(series);
  const offersLog = !axis.fromZero && values.length > 1 && least(values) > 0;
  let drawn, cursor;

  const tell = (label, valueOf) => fill(readout, {}, [
    faint(label),
    series.map((each) => html("span", {}, several && named(each.run), figure(valueOf(each)))),
  ]);
  const rest = () => {
    cursor?.remove();
    readout.replaceChildren();
    tell("last", (each) => ("last" in each ? each.last : each.points.at(-1)[1]));
  };
  const draw = () => {
    drawn = drawing(series, axis, plot.clientWidth, plot.clientHeight, toggle.checked);
    plot.replaceChildren(drawn.node);
  };
  const nearest = (points, at) =>
    points.reduce((a, b) => (Math.abs(b[0] - at) < Math.abs(a[0] - at) ? b : a));
  plot.addEventListener("pointermove", (event) => {
    if (!drawn.xAt) return;
    const pointed = drawn.xAt(event.clientX - plot.getBoundingClientRect().left);
    const [at] = nearest(series.flatMap((each) => each.points), pointed);
    cursor?.remove();
    drawn.node.append((cursor = drawn.upright(at, { class: "cursor" })));
    readout.replaceChildren();
    const reaches = ({ points }) => points[0][0] <= at && at <= points.at(-1)[0];
    tell(axis.label(at), (each) => (reaches(each) ? nearest(each.points, at)[1] : undefined));
  });
  plot.addEventListener("pointerleave", rest);
  toggle.addEventListener("change", draw);
  redraws.push(draw);
  rest();
  const control = offersLog && html("label", { class: "faint" }, toggle, "log");
  return html("div", { class: "card chart" }, titled(title, control), plot, readout);
}

const redraws = [];
const STEPS = {
  label: (at) => `step ${whole(at)}`,
  ticks: (end, count) => ticks(0, end, count).filter(Number.isInteger).map((at) => [at, brief(at)]),
  resumeAt: (stretch) => stretch.from,
};
const TIME = {
  fromZero: true,
  label: (at) => `after ${duration(at)}`,
  ticks(end, count) {
    const [unit, size] = end > 7200 ? ["h", 3600] : end > 180 ? ["min", 60] : ["s", 1];
    return ticks(0, end / size, count * 0.8).map((at) => [at * size, `${figure(at)} ${unit}`]);
  },
  resumeAt: (stretch) => stretch.offset,
};

// One chart for each name in the runs' lists `key`.
function charts(key, axis) {
  const byName = new Map();
  for (const run of runs) {
    const resumes = run.stretches.slice(1).map(axis.resumeAt);
    for (const each of run[key])
      byName.set(each.name, [...(byName.get(each.name) ?? []), { ...each, run, resumes }]);
  }
  const isLoss = (name) => Number(/loss/i.test(name));
  const names = [...byName.keys()].sort((a, b) => isLoss(b) - isLoss(a));
  return names.map((name) => chart(name, byName.get(name), axis));
}

// ---- The other parts

const speedOf = (stretches) => {
  const seconds = sum(stretches.map((each) => each.seconds));
  const count = sum(stretches.map((each) => each.count));
  return seconds ? `${figure(count / seconds)} ${stretches.at(-1).unit}/s` : "";
};
const layoutOf = ({ processes, lanes, device }) =>
  `${processes} ${device.toUpperCase()} process${processes > 1 ? "es" : ""}, ` +
  `${lanes} lane${lanes > 1 ? "s" : ""}`;

function overview() {
  const heads = ["Run", "Status", "Step", "Training time", "Throughput", "On"];
  return table(heads, runs.map((run) => {
    const last = run.stretches.at(-1);
    return [
      named(run),
      run.status && html("b", { class: run.status }, run.status),
      [whole(Math.max(run.step, last?.to ?? 0)), last?.total ? faint(` of ${whole(last.total)}`) : ""],
      last && duration(sum(Object.values(run.split))),
      speedOf(run.stretches),
      last && layoutOf(last),
    ];
  }));
}

function timeSplit(run) {
  const total = sum(Object.values(run.split)), slow = run.stretches.at(-1).straggler;
  const shares = Object.entries(run.split).map(([phase, seconds]) => ({
    seconds, colour: PHASES[phase], name: phase === "waiting" ? "waiting for others" : phase,
  })).filter((each) => each.seconds >= 0.005 * total);
  return html("div", { class: "split" },
    several && named(run),
    html("div", { class: "shares" }, shares.map(({ name, seconds, colour }) => html("div", {
      style: `flex: ${(100 * seconds) / total}; background: ${colour}`,
      title: `${name}: ${duration(seconds)}`,
    }))),
    html("div", { class: "legend" }, shares.map(({ name, seconds, colour }) =>
      html("span", {}, dot(colour), `${name} `, html("b", {}, percent(seconds / total))))),
    slow && html("p", { class: "stopped" },
      `Process ${slow.rank} was last in ${percent(slow.share_of_calls)} of the calls, and the ` +
      `others waited ${duration(slow.waited_s)} for it.`));
}

function stretches() {
  const heads = ["Run", "Began", "Steps", "For", "Throughput", "On", "Transport", "Ended"];
  return table(heads, runs.flatMap((run) => run.stretches.map((each) => [
    named(run),
    date(each.time),
    [`${whole(each.from)} to ${whole(each.to)}`, each.from ? faint(" resumed") : ""],
    duration(each.seconds),
    speedOf([each]),
    layoutOf(each),
    each.transport,
    html("span", { class: each.how }, each.how, each.error && `: ${each.error}`),
  ])));
}

function proofs() {
  const many = (count, noun) => `${whole(count)} ${noun}${count > 1 ? "s" : ""}`;
  const found = ({ event, calls, what }) => ({
    verified: `A resume made ${many(calls, "step")} again, with the same bits.`,
    audit: `${many(calls, "audit")} found the same bits on another process.`,
    change: html("span", { class: "stopped" }, `The run went on, though it differs ${what}.`),
  })[event];
  const lines = runs.flatMap((run) => run.proofs.filter((each) => each.event !== "loss").map((each) => [
    named(run),
    whole(each.step) + (each.to > each.step ? ` to ${whole(each.to)}` : ""),
    found(each),
  ]));
  return lines.length > 0 && table(["Run", "Step", "Finding"], lines);
}

function losses() {
  const lines = runs.flatMap((run) => run.proofs.filter((each) => each.event === "loss").map((each) => [
    named(run),
    whole(each.step),
    each.what,
    whole(each.processes),
    `${each.lost_s.toFixed(2)} s`,
    each.steps_lost === null ? "none" : html("span", { class: "stopped" }, `${whole(each.steps_lost)}, and a restart`),
  ]));
  return lines.length > 0 && table(["Run", "After step", "What happened", "Processes left", "Time lost", "Steps lost"], lines);
}

function matrix({ classes, allClasses, counts, totals }) {
  const long = classes.some((name) => name.length > 2);
  const head = (name, upright) =>
    html("th", { title: name }, html("span", upright ? { class: "upright" } : {}, name));
  const cell = (count, row, column) => {
    // The square root keeps a rare mistake visible beside a full diagonal.
    const depth = count && Math.sqrt(count / totals[row]);
    const colour = row === column ? "37 99 201" : "208 60 48";
    return html("td", {
      style: `background: rgb(${colour} / ${depth.toFixed(2)})${depth > 0.6 ? "; color: #fff" : ""}`,
      title: `${classes[row]} taken for ${classes[column]}: ${count} of ${totals[row]}`,
    }, count ? String(count) : "");
  };
  const some = allClasses > classes.length &&
    ` These are the ${classes.length} of ${allClasses} classes with the commonest mistakes.`;
  return [
    html("table", { class: classes.length > 12 ? "matrix dense" : "matrix" },
      html("tr", {}, html("th"), classes.map((name) => head(name, long))),
      counts.map((line, row) =>
        html("tr", {}, head(classes[row]), line.map((count, column) => cell(count, row, column))))),
    html("p", { class: "faint" }, "A row is a true class, and a column a predicted one.", some),
  ];
}

function picture(run, { name, frames }) {
  const last = frames.length - 1;
  const slider = html("input", { type: "range", min: 0, max: last, value: last, "aria-label": "step" });
  const step = faint(), body = html("div", { class: "scroll" });
  const show = () => {
    const frame = frames[slider.value];
    step.textContent = `step ${whole(frame.step)}`;
    body.replaceChildren(...("png" in frame
      ? [html("img", { src: `data:image/png;base64,${frame.png}`, alt: name })]
      : matrix(frame)));
  };
  slider.addEventListener("input", show);
  show();
  const title = [name, several && faint(" ", named(run))];
  return html("div", { class: "card picture" },
    titled(title, html("label", {}, step, last > 0 && slider)), body);
}

// ---- The page

function section(title, note, ...parts) {
  const shown = parts.filter(Boolean);
  const heading = html("h2", {}, title, note && faint(` · ${note}`));
  return shown.length > 0 && html("section", {}, heading, shown);
}

function grid(cards, wide) {
  const kind = wide || [1, 2, 4].includes(cards.length) ? "grid wide" : "grid";
  return cards.length > 0 && html("div", { class: kind }, cards);
}

const timed = runs.filter((run) => run.stretches.length);
const resumed = runs.some((run) => run.stretches.length > 1);
const pictures = runs.flatMap((run) => run.pictures.map((each) => [run, each]));
pictures.sort(([, a], [, b]) => ("png" in b.frames[0]) - ("png" in a.frames[0]));
const heading = several ? `${runs.length} runs` : runs[0].name;
document.title = `${heading} · samestep`;
fill(document.querySelector("main"), {}, [
  html("header", {}, html("h1", {}, heading), faint(`samestep report, as of ${date(report.time)}`)),
  overview(),
  section("Metrics", `by step${resumed ? "; a dashed line is a resume" : ""}`,
    grid(charts("curves", STEPS)) || html("p", { class: "faint" }, "Nothing has been logged yet.")),
  section("Speed and memory", "by training time", grid(charts("measures", TIME))),
  section("Where the time went", "on the main process",
    timed.length && html("div", { class: "card" }, timed.map(timeSplit))),
  section("Stops and resumes", "", timed.length && stretches()),
  section("Lost processes", "", losses()),
  section("Checks of the bits", "", proofs()),
  section("Images", "", grid(pictures.map(([run, each]) => picture(run, each)), true)),
]);

// Charts are drawn in pixels, so that their text keeps its size at any width.
const redraw = () => redraws.forEach((draw) => draw());
redraw();
new ResizeObserver(redraw).observe(document.querySelector("main"));
