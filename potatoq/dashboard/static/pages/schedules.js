import { get } from "../api.js";
import { h } from "../dom.js";
import { moment, number } from "../format.js";
import { badge, button, empty, notice, table, taskLink, toast, twoLines } from "../widgets.js";

function actions({ name, enabled, task }, view) {
  const run = async () => {
    const { id } = await view.change("schedules/run", { name });
    toast("good", `Sent ${name}. `, id && taskLink(id, "Follow it"));
  };
  const toggle = () => view.change(`schedules/${enabled ? "disable" : "enable"}`, { name });
  return [task && button("Run now", run, { subject: name }), button(enabled ? "Disable" : "Enable", toggle, { subject: name })];
}

function state({ problem, enabled }) {
  if (problem) return [badge("Broken", "bad"), h("div.small", problem)];
  return enabled ? badge("Enabled", "good") : badge("Disabled", "warn");
}

export default {
  title: "Schedules",
  about: "The periodic tasks, with their last and next run.",
  every: 10,
  load: () => get("schedules"),
  draw: ({ leader, entries }, view) =>
    entries.length
      ? [
          leader
            ? notice("good", `The beat ${leader} leads.`)
            : notice("warn", "No Potatoq beat is running. ", h("code", "potatoq beat"), " starts one."),
          table("Schedules", entries, [
            ["Entry", (entry) => twoLines(entry.name, entry.task ?? "not in beat_schedule")],
            ["Schedule", (entry) => h("span.code.word", entry.schedule ?? "–")],
            ["Last run", (entry) => moment(entry.last_run)],
            ["Next run", (entry) => moment(entry.next_run)],
            ["Runs", (entry) => number(entry.runs), "number"],
            ["State", state],
            view.isOperator && ["", (entry) => actions(entry, view), "actions"],
          ]),
        ]
      : empty("No schedules", "Add entries to ", h("code", "beat_schedule"), ", and give the dashboard your app with ", h("code", "-A"), "."),
};
