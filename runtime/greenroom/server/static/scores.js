// A job's scores with their intervals, and the differences between two jobs.

import { count, h, plural, table } from "./dom.js";

export const figure = (value) =>
  value == null
    ? "–"
    : Number(value).toLocaleString([], {
        maximumFractionDigits: 3,
        maximumSignificantDigits: 3,
        roundingPriority: "morePrecision",
      });
export const signed = (value) => `${value > 0 ? "+" : ""}${figure(value)}`;
export const toneOf = (change) => (change > 0 ? "completed" : change < 0 ? "failed" : "level");
const number = (text) => h("td.number", {}, text);

/** A value and its interval on the axis from `from` to `to`. */
function whisker(value, interval, [from, to], zero) {
  const at = (each) => (100 * (each - from)) / (to - from || 1);
  const [range, point, [low, high]] = [h("span.range"), h("span.point"), interval ?? [value, value]];
  Object.assign(range.style, { left: `${at(low)}%`, width: `${at(high) - at(low)}%` });
  point.style.left = `${at(value)}%`;
  return h("td", {}, h(`div.whisker${zero ? ".centred" : ""}`, { "aria-hidden": "true" }, range, point));
}

export function scoresTable(scores, intervals) {
  const most = Math.max(0, ...Object.values(scores).map((score) => Object.keys(score.pass_at).length));
  const ks = Array.from({ length: most }, (_, at) => at + 1).filter(
    (k) => k > 1 && (k === most || Number.isInteger(Math.log2(k))),
  );
  const rows = Object.entries(scores).map(([name, { mean, rows, samples, pass_at, pass_all }]) => {
    const interval = Object.hasOwn(intervals, name) ? intervals[name] : null;
    const ends = interval ?? [mean];
    return h(
      "tr",
      { "data-status": "running" },
      h("td", {}, h("b", {}, name)),
      number(figure(mean)),
      number(interval?.map(figure).join(" to ") ?? "–"),
      whisker(mean, interval, [Math.min(0, ...ends), Math.max(1, ...ends)]),
      ks.flatMap((k) => [number(figure(pass_at[k])), number(figure(pass_all[k]))]),
      number(count(rows)),
      number(count(samples)),
    );
  });
  return table(
    ["Score", "Mean#", "95% interval#", "", ...ks.flatMap((k) => [`pass@${k}#`, `pass^${k}#`]), "Rows#", "Samples#"],
    h("tbody", {}, rows),
  );
}

export function differencesTable({ a, b, scores }) {
  const rows = Object.entries(scores).map(([name, { mean_a, mean_b, difference, interval, rows, higher, lower, unpaired }]) => {
    const reach = 1.1 * Math.max(...(interval ?? [difference]).map(Math.abs)) || 1;
    // Only a difference whose interval leaves out zero gets a colour.
    const clear = interval && (interval[0] > 0 || interval[1] < 0);
    const apart = unpaired ? `, and ${count(unpaired)} in only one job` : "";
    return h(
      "tr",
      { "data-status": toneOf(clear ? difference : 0) },
      h("td", {}, h("b", {}, name)),
      h("td.number.change", {}, signed(difference)),
      number(interval?.map(signed).join(" to ") ?? "–"),
      whisker(difference, interval, [-reach, reach], true),
      [mean_a, mean_b].map((mean) => number(figure(mean))),
      h("td.muted", {}, `${count(higher)} higher and ${count(lower)} lower of ${plural(rows, "row")}${apart}`),
    );
  });
  return table(["Score", "Difference#", "95% interval#", "", `${a}#`, `${b}#`, "Rows"], h("tbody", {}, rows));
}
