// The first view: alarms, the run in a few figures, and the charts.

class OverviewView {
  view = "overview";
  element = h("div");
  #shown = null;

  go() {
    this.runChanged();
  }

  close() {}

  runChanged() {
    if (this.#shown === source.overview) return;
    this.#shown = source.overview;
    chartSizes.disconnect();
    keepingPlace(this.element, () => show(this.element, overviewParts(source.overview)));
  }
}

function overviewParts(run) {
  const charts = (section) => run.charts.filter((chart) => chart.section === section).map(chartCard);
  const part = (title, ...content) => h("section", h("h2", title), content);
  const components = charts("components");
  const leftOut = run.components_left_out;
  return [
    run.fork && forkNote(run.fork),
    run.alarms.length > 0 && alarmList(run.alarms),
    h("div.tiles", tiles(run)),
    h("div.lead", charts("reward"), timeCard(run)),
    charts("parts").length > 0 && part("Tasks and sources", h("div.charts", charts("parts"))),
    components.length > 0 &&
      part(
        "Reward components",
        h("div.charts", components),
        leftOut > 0 && h("p.muted", `The CSV has ${count(leftOut, "more component")}.`),
      ),
    part("Policy", h("div.charts", charts("policy"))),
    part("Time and cost", h("div.charts", charts("time"))),
    charts("health").length > 0 && part("Signal", h("div.charts", charts("health"))),
  ];
}

function forkNote({ run, step }) {
  const origin = h("b", `A fork of ${run}, from step ${step}.`);
  return h("p.card.forked", origin, step > 0 && " Up to that step the charts are the parent's, which has the samples.");
}

function tiles({ totals, time }) {
  const tile = (name, value, note) => h("div.card.tile", h("h3", name), h("div.figure", value), h("div.note", note));
  const isJudged = totals.headline === "reward";
  const journey = (from, to) => [
    h("span.muted", score(from), " → "),
    score(to),
    from != null && to != null && h(`span.change.${tone(isJudged ? to - from : from - to)}`, signed(to - from)),
  ];
  const [first, last] = totals.validation;
  const steps = totals.training_window === 1 ? "step" : count(totals.training_window, "step");
  const seconds = time.reduce((sum, part) => sum + part.seconds, 0);
  return [
    last
      ? tile(`Validation ${totals.headline}`, journey(first.reward, last.reward), `step ${first.step} to step ${last.step}`)
      : tile(`Validation ${totals.headline}`, score(first?.reward), first ? `at step ${first.step}` : "none measured"),
    totals.training
      ? tile(`Training ${totals.headline}`, journey(...totals.training), `first and last ${steps}`)
      : tile(`Training ${totals.headline}`, NONE, "no step has ended"),
    tile("Samples", number(totals.samples), `${number(totals.samples_failed)} failed, ${number(totals.samples_rejected)} rejected`),
    tile("Time", duration(seconds), `${number(totals.tokens_generated)} tokens generated`),
    isJudged && tile("Judge cost", number(totals.cost), costNote(totals)),
  ];
}

function costNote({ cost, savings }) {
  const worth = (name, amount) => amount !== 0 && `${name} ${amount > 0 ? "saved" : "added"} ${number(Math.abs(amount))}`;
  const saved = [worth("flex", savings.flex), worth("prompt cache", savings.cache)].filter(Boolean);
  return saved.join(", ") || (cost ? "at the recipe's prices" : "nothing charged");
}

function timeCard({ time, advice }) {
  const total = time.reduce((sum, part) => sum + part.seconds, 0);
  const title = h("h3", "Where the learner's time went");
  if (!total) return h("div.card.time", title, h("p.blank", "No step has ended."));
  const row = ({ cause, seconds, colour }) =>
    h("tr", h("td", swatch(colour), cause), h("td.muted", duration(seconds)), h("td", percent(seconds / total)));
  return h(
    "div.card.time",
    title,
    h("div.bar", time.map(({ seconds, colour }) => h("span", { style: { flexGrow: (100 * seconds) / total, background: colour } }))),
    h("table", time.filter((part, i) => !i || part.seconds >= total / 1000).map(row)),
    advice && h("p.advice", advice),
  );
}
