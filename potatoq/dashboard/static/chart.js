import { h, svg } from "./dom.js";

const WIDTH = 300;
const HEIGHT = 70;

// Split the samples where a value is missing, so that an outage shows as a gap.
function runs(samples, field) {
  const found = [[]];
  for (const sample of samples) {
    if (sample[field] == null) found.push([]);
    else found.at(-1).push(sample);
  }
  return found.filter((run) => run.length);
}

export function chart(samples, { title, field, unit, show, tone }) {
  const peak = Math.max(0, ...samples.map((sample) => sample[field] ?? 0));
  const start = samples[0]?.at ?? 0;
  const span = (samples.at(-1)?.at ?? 0) - start;
  const x = (sample) => (span ? ((sample.at - start) / span) * WIDTH : WIDTH);
  const y = (sample) => HEIGHT - 2 - (sample[field] / (peak || 1)) * (HEIGHT - 6);
  const shapes = runs(samples, field).map((run) => {
    const line = run.map((sample) => `${x(sample)},${y(sample)}`).join(" ");
    const area = `${x(run[0])},${HEIGHT} ${line} ${x(run.at(-1))},${HEIGHT}`;
    return [svg("polygon", { points: area }), svg("polyline", { points: line })];
  });

  const value = h("span.figure", show(samples.at(-1)?.[field]));
  const summary = span ? `${Math.ceil(span / 60)} min peak: ${show(peak)}` : "Collecting samples…";
  const caption = h("div.small", summary);
  const onpointermove = ({ offsetX, currentTarget }) => {
    const at = start + (offsetX / currentTarget.clientWidth) * span;
    const sample = samples.find((each) => each.at >= at);
    if (sample) caption.textContent = `${show(sample[field])} at ${new Date(sample.at * 1000).toLocaleTimeString()}`;
  };
  const frame = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" };
  const plot = svg("svg", { ...frame, onpointermove, onpointerleave: () => (caption.textContent = summary) }, shapes);
  return h(`figure.card.chart.${tone}`, h("figcaption", title), h("div", value, h("span.small", unit)), caption, plot);
}
