const form = $("controls").elements;
const LONG = 900; // characters shown before "Show all"
const OUTCOMES = {
  fits: ["good", "Fits", "The request is within the budget, and every pinned item is in it."],
  compacted_with_provenance_loss: ["fold", "Fits, compacted", "Folded sources can no longer be cited one by one."],
  budget_exceeded: ["bad", "Refused: over the budget"],
  error: ["bad", "Refused: the policy failed"],
};
const text = (number) => visible(data.texts[number]);
const start = (source) => source.blocks.map(([, number]) => text(number).slice(0, 240)).join(" ");
const native = (number) =>
  JSON.parse(data.messages[number][2].map((piece) => typeof piece === "string" ? piece : JSON.stringify(data.texts[piece])).join(""));

function block([label, number]) {
  const whole = text(number);
  const body = el("div", "text", whole.length > 1.5 * LONG ? `${whole.slice(0, LONG)}…` : whole);
  const more = whole.length > 1.5 * LONG && el("button", "", `Show all ${n(whole.length)} characters`);
  if (more) more.onclick = () => {
    Object.assign(body, { textContent: whole, tabIndex: -1 }).focus({ preventScroll: true });
    more.remove();
  };
  return el("div", label ? "block data" : "block", label && el("div", "id", visible(label)), body, more);
}

const rows = data.sources.map((source) => {
  const [fate, reason, size] = [el("span", "tag"), el("span", "reason"), el("span", "size")];
  const head = el("span", "row", fate, el("b", "", visible(source.role)), el("span", "id", visible(source.id)),
    source.pinned && el("span", "tag pin", "pinned"), reason, size);
  const node = el("details", "source", el("summary", "", head, el("span", "start", start(source))));
  node.addEventListener("toggle", () => node.append(...source.blocks.map(block)), { once: true });
  return { node, fate, reason, size };
});
fill($("sources"), rows.map((row) => row.node));

function lossList(losses) {
  const items = losses.map(([place, sentence]) => {
    const link = Object.assign(el("a", "id", visible(data.sources[place].id)), { href: "#sources" });
    link.onclick = (event) => {
      event.preventDefault();
      rows[place].node.open = true;
      rows[place].node.firstChild.focus();
    };
    return el("li", "", link, ` “${sentence === null ? start(data.sources[place]) : text(sentence)}”`);
  });
  const rest = items.length > 4 ? items.splice(3) : [];
  return [el("ul", "", items), rest.length > 0 && el("details", "", el("summary", "", `${rest.length} more`), el("ul", "", rest))];
}

function showOutcome(result) {
  const pins = result.losses.filter(([, sentence]) => sentence === null);
  const rules = result.losses.filter(([, sentence]) => sentence !== null);
  const [tone, title, words] = OUTCOMES[result.outcome] ?? [];
  fill($("outcome"),
    pins.length > 0 && el("div", "notice bad lost",
      el("strong", "", `▲ Obligation lost: ${counted(pins.length, "pinned item")} dropped or shortened, so a model call would be refused`),
      lossList(pins)),
    rules.length > 0 && el("div", "notice warn",
      el("strong", "", `△ Rule or correction lost: ${counted(rules.length, "sentence")} that nobody pinned`), lossList(rules)),
    title && el("div", `notice brief ${rules.length ? "plain" : tone}`, el("strong", "", title), " ", words ?? visible(result.refusal)));
}

function showLines(result, unit, budget) {
  const lines = Object.entries(result.lines ?? {}).filter(([name, size]) => size || unit.whole[name]);
  const used = sum(lines.map(([, size]) => size));
  const sent = result.lines ? `${n(used)} of ${n(budget)} ${unit.name} (${result.exact ? "exact" : "estimated"})` : "Nothing is sent";
  $("total").textContent = `${sent} · untrimmed ${n(sum(Object.values(unit.whole)))} · counter ${unit.counter}`;
  fill($("bar"), lines.map(([name, size]) => {
    const part = el("span", name);
    part.style.width = `${100 * size / budget}%`;
    return part;
  }));
  fill($("lines"),
    lines.map(([name, size]) => key(name, `${name} `, el("b", "", n(size)),
      unit.whole[name] > size && el("span", "muted", ` of ${n(unit.whole[name])}`))),
    result.lines && el("li", "", "free ", el("b", "", n(budget - used))));
}

function showSources(result, unit) {
  const [flagged, tally] = [new Set(result.losses.map(([place]) => place)), { kept: 0, shrunk: 0, folded: 0, omitted: 0 }];
  rows.forEach((row, place) => {
    const [fate, reason] = result.fates ? data.fates[result.fates[place]] : ["not sent", ""];
    if (result.fates) tally[fate] += 1;
    row.node.className = `source ${result.fates ? fate : "plain"}${flagged.has(place) ? " flagged" : ""}`;
    row.fate.textContent = fate;
    row.reason.textContent = visible(reason);
    row.size.textContent = n(unit.sizes[place]);
  });
  fill($("strip"), rows.map((row, place) => {
    const part = el("span", row.node.classList[1]);
    part.style.flexGrow = unit.sizes[place];
    return part;
  }));
  fill($("tally"), Object.entries(tally).map(([fate, count]) => count && el("span", `tag ${fate}`, `${n(count)} ${fate}`)));
}

function showReceived(result) {
  if (!result.messages) return fill($("received"), el("p", "muted", "Nothing: the builder refuses to send this request."));
  const system = result.system === null ? [] : [result.system];
  if (form.view.value === "json") {
    const request = { system: system.map(native)[0] ?? null, tools: result.tools?.map(native) ?? null, messages: result.messages.map(native) };
    return fill($("received"), el("pre", "", visible(JSON.stringify(request, null, 2))));
  }
  fill($("received"),
    result.tools?.length && el("details", "sent", el("summary", "label", counted(result.tools.length, "tool schema")),
      result.tools.map((number) => el("pre", "block", visible(JSON.stringify(native(number)))))),
    [...system, ...result.messages].map((number) => {
      const [role, blocks] = data.messages[number];
      return el("div", role === "user" ? "sent user" : "sent", el("h3", "", role), blocks.map(block));
    }));
}

function show() {
  const unit = data.units[form.unit.value];
  form.budget.max = unit.budgets.length - 1;
  const step = Number(form.budget.value);
  const [budget, result] = [unit.budgets[step], unit.results[form.policy.value][step]];
  $("amount").textContent = n(budget);
  form.budget.setAttribute("aria-valuetext", `${n(budget)} ${unit.name}`);
  document.querySelectorAll(".mark").forEach((mark, policy) => {
    const other = unit.results[policy][step];
    const [sign, tone, meaning] = other.refusal ? ["✕", "plain", "refuses"]
      : other.outcome === "obligation_lost" ? ["▲", "bad", "loses a pin"]
      : other.losses.length ? ["△", "warn", "loses a rule or correction"] : ["", "", "fits"];
    Object.assign(mark, { textContent: sign, className: `mark ${tone}` });
    mark.previousSibling.previousSibling.setAttribute("aria-label", `${data.policies[policy]}: ${meaning}`);
  });
  $("command").textContent = result.command;
  $("copy").textContent = "Copy command";
  showOutcome(result);
  showLines(result, unit, budget);
  showSources(result, unit);
  showReceived(result);
  return new URLSearchParams({ policy: data.policies[form.policy.value], budget, unit: unit.name });
}

// The address holds the choice, so that a link or a reload shows the same.
function restore() {
  const asked = new URLSearchParams(location.hash.slice(1));
  const unit = Math.max(0, data.units.findIndex((each) => each.name === asked.get("unit")));
  const budgets = data.units[unit].budgets;
  const step = budgets.indexOf(Number(asked.get("budget")));
  document.getElementsByName("policy")[Math.max(0, data.policies.indexOf(asked.get("policy")))].checked = true;
  form.unit.value = unit;
  form.budget.max = budgets.length - 1;
  form.budget.value = step < 0 ? Math.floor(budgets.length / 2) : step;
  show();
}

document.addEventListener("input", () => history.replaceState(null, "", `#${show()}`));
addEventListener("hashchange", restore);
$("copy").onclick = async () => {
  getSelection().selectAllChildren($("command"));
  const copied = await navigator.clipboard?.writeText($("command").textContent).then(() => true, () => false);
  $("copy").textContent = copied ? "Copied" : "Selected: copy it";
};
restore();
