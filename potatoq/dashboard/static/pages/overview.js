import { get } from "../api.js";
import { chart } from "../chart.js";
import { h } from "../dom.js";
import { counted, duration, number, sum } from "../format.js";
import { badge, button, empty, link, notice, table, toast } from "../widgets.js";

const CHARTS = [
  { title: "Depth", field: "depth", unit: "ready", show: number, tone: "blue" },
  { title: "Throughput", field: "throughput", unit: "started / min", show: number, tone: "good" },
  { title: "Failures", field: "failures", unit: "failed / min", show: number, tone: "bad" },
  { title: "Wait", field: "wait", unit: "oldest", show: duration, tone: "warn" },
];

function headline({ workers, queues }) {
  if (!workers) return notice("plain", "Asking the workers…");
  const kinds = Object.entries(workers).map(([kind, count]) => counted(count, `${kind} worker`));
  if (!kinds.length) return notice("warn", "No worker answers. ", h("a", { href: "#workers" }, "Why not?"));
  const totals = ["running", "ready", "delayed", "throttled", "failed"].map((name) => `${number(sum(queues, name))} ${name}`);
  return notice("good", h("strong", `${kinds.join(" and ")} online.`), ` ${totals.join(", ")}.`);
}

function pauseButton(queue, view) {
  const [text, verb, done] = queue.paused ? ["Resume", "resume", "Resumed"] : ["Pause", "pause", "Paused"];
  const act = async () => {
    await view.change(`queues/${verb}`, { name: queue.name });
    toast("good", `${done} ${queue.name}.`);
  };
  return button(text, act, { subject: queue.name });
}

function queueTable(queues, view) {
  const count = (name) => (queue) =>
    h(queue[name] ? "span" : "span.faint", queue.estimated.includes(name) && "≈", number(queue[name]));
  const failures = (queue) =>
    queue.failed ? h("a.bad", { href: link("failed", { queue: queue.name }) }, number(queue.failed)) : count("failed")(queue);
  return table("Queues", queues, [
    ["Queue", (queue) => [h("span.strong", queue.name), " ", queue.paused && badge("Paused", "warn")]],
    ["Ready", count("ready"), "number"],
    ["Running", count("running"), "number"],
    ["Delayed", count("delayed"), "number"],
    ["Throttled", count("throttled"), "number"],
    ["Failed", failures, "number"],
    ["Oldest", (queue) => duration(queue.oldest_age), "number"],
    view.isOperator && ["", (queue) => pauseButton(queue, view), "actions"],
  ]);
}

export default {
  title: "Overview",
  about: "What waits, what runs and what failed, across every queue.",
  every: 5,
  load: () => get("overview"),
  draw: (answer, view) => [
    headline(answer),
    answer.warnings.map((warning) => notice("warn", warning)),
    h("div.charts", CHARTS.map((options) => chart(answer.history, options))),
    answer.queues.length
      ? [h("h2", "Queues"), queueTable(answer.queues, view)]
      : empty("No queues yet", "A queue appears once a task is sent to it or a worker listens to it."),
  ],
};
