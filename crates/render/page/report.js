"use strict";

const PALETTE = ["#4c8bf5", "#ee8445", "#33b389", "#a078ee", "#d4a920", "#df6cbf", "#4db8d1"];
const SIZE_TICKS = Array.from({ length: 50 }, (_, power) => 2 ** power);

const theme = (name) => () => getComputedStyle(document.body).getPropertyValue(name);
const scaled = (value, units) => {
  const [name, size] = units.findLast(([, size]) => value >= size) ?? units[0];
  return `${Number((value / size).toPrecision(4))}${name}`;
};
const FORMATS = {
  bytes: (value) => scaled(value, [[" B", 1], [" KiB", 2 ** 10], [" MiB", 2 ** 20], [" GiB", 2 ** 30]]),
  seconds: (value) => scaled(value, [[" µs", 1e-6], [" ms", 1e-3], [" s", 1]]),
  rate: (value) => scaled(value, [["", 1], ["K", 1e3], ["M", 1e6]]),
  dollars: (value) => `$${FORMATS.rate(value)}`,
};

function line(chart, series, index) {
  const common = { label: series.name, value: (_, value) => (value == null ? "-" : FORMATS[chart.unit](value)) };
  if (chart.kind !== "timeline") {
    const stroke = PALETTE[index % PALETTE.length];
    return { ...common, stroke, width: chart.kind === "curves" ? 2 : 0, points: { show: true, size: 7, fill: stroke } };
  }
  const stroke = theme(series.name === "reserved" ? "--calm" : "--accent");
  // uPlot keeps the highest and the lowest value under each pixel, so no peak is lost here either.
  const paths = uPlot.paths.stepped({ align: 1 });
  return { ...common, stroke, paths, fill: () => `${stroke()}38`, points: { show: false } };
}

function level({ name, value }, index) {
  const stroke = theme(index === 0 ? "--bad" : "--faint");
  return { label: name, value: () => FORMATS.bytes(value), stroke, dash: [6, 4], points: { show: false } };
}

function draw(chart, element) {
  const axis = { stroke: theme("--faint"), grid: { stroke: theme("--rule"), width: 1 }, ticks: { show: false } };
  const size = () => ({ width: element.clientWidth, height: 260 });
  const fromZero = { range: (_, low, high) => [0, (high || 1) * 1.06] };
  const plot = new uPlot(
    {
      ...size(),
      scales: { x: { time: false, ...(chart.kind === "points" && fromZero) }, y: fromZero },
      axes: [
        { ...axis, ...(chart.kind !== "timeline" && { label: chart.x_name }) },
        {
          ...axis,
          size: 76,
          values: (_, ticks) => ticks.map((tick) => (tick ? FORMATS[chart.unit](tick) : "0")),
          ...(chart.unit === "bytes" && { incrs: SIZE_TICKS }),
        },
      ],
      series: [
        { label: chart.x_name },
        ...chart.series.map((series, index) => line(chart, series, index)),
        ...chart.levels.map(level),
      ],
    },
    [chart.x, ...chart.series.map((series) => series.values), ...chart.levels.map(({ value }) => chart.x.map(() => value))],
    element,
  );
  new ResizeObserver(() => plot.setSize(size())).observe(element);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plot.redraw());
  return plot;
}

const charts = JSON.parse(document.getElementById("charts").textContent);
const plots = [...document.querySelectorAll(".chart")].map((element, index) => draw(charts[index], element));

for (const flame of document.querySelectorAll(".flame")) {
  const zoom = (from, span) => {
    flame.style.setProperty("--from", from);
    flame.style.setProperty("--span", span);
  };
  flame.addEventListener("click", ({ target }) => {
    const box = target.closest("[data-purpose]");
    if (box) zoom(box.style.getPropertyValue("--left"), box.style.getPropertyValue("--width"));
  });
  flame.addEventListener("dblclick", () => zoom(0, 1));
}
