// Names reach the page only as text nodes and attribute values, so nothing in them is markup.
const data = JSON.parse(document.getElementById("data").textContent);
const plan = data.plan;
const tensors = new Map([...Object.entries(plan.parameters), ...Object.entries(plan.tensors)]);
const isParameter = name => Object.hasOwn(plan.parameters, name);
const devicesOfStage = plan.mesh.reduce((a, b) => a * b);

function fill(node, attributes, children) {
    for (const [name, value] of Object.entries(attributes))
        if (name.startsWith("on"))
            node[name] = value;
        else
            node.setAttribute(name, value);
    for (const child of children.flat(Infinity))
        if (child !== null && child !== false && child !== undefined)
            node.append(child);
    return node;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
    fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const section = (id, ...children) => fill(document.getElementById(id), {}, children);
const replace = (node, ...children) => { node.replaceChildren(); fill(node, {}, children); };

const sum = (list, of) => list.reduce((total, item) => total + of(item), 0);
const largest = (list, of) => list.reduce((most, item) => Math.max(most, of(item)), 0);
const range = length => Array.from({length}, (_, i) => i);

function groupBy(list, keyOf) {
    const groups = new Map();
    for (const item of list) {
        if (!groups.has(keyOf(item)))
            groups.set(keyOf(item), []);
        groups.get(keyOf(item)).push(item);
    }
    return groups;
}

// Three significant digits, as the command prints them.
function scaled(value, step, units) {
    let unit = 0;
    for (; value >= step && unit + 1 < units.length; unit++)
        value /= step;
    return `${value.toFixed(unit === 0 || value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2)} ${units[unit]}`;
}

const duration = ns => ns > 0 ? scaled(ns, 1000, ["ns", "µs", "ms", "s"]) : "0 s";
const seconds = s => duration(Math.round(s * 1e9));
const bytes = n => scaled(n, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]);
const percent = (part, whole) => `${(whole ? 100 * part / whole : 0).toFixed(part * 10 < whole ? 1 : 0)}%`;
const counted = (n, one, many = `${one}s`) => `${n.toLocaleString("en")} ${n === 1 ? one : many}`;

function parallelText(parallel) {
    return (parallel.stages > 1 ? `${parallel.stages} stages of ` : "") + `mesh ${parallel.mesh.join("x")}` +
        (parallel.schedule === "zero_bubble" ? ", zero bubble" : "") +
        (parallel.interleave > 1 ? `, interleave ${parallel.interleave}` : "") +
        `, ${counted(parallel.accumulation, "micro-batch", "micro-batches")}`;
}

const colour = name => `--colour: var(--${name})`;
const key = (name, text) => html("span", {class: "key", style: colour(name)}, text);
const cell = (kind, ...children) => html("td", {class: kind}, children);
const header = (...names) => html("thead", {}, html("tr", {}, names.map(
    name => html("th", {class: name.startsWith(">") ? "number" : ""}, name.replace(">", "")))));

// Each part is [share of the width, colour, class].
const bar = (parts, kind = "") => html("div", {class: `bar ${kind}`}, parts.map(([share, name, style = ""]) =>
    html("span", {class: style, style: `${colour(name)}; width: ${100 * Math.max(0, share)}%`})));

const layout = text => html("span", {class: "layout"}, text.split(/(S\(\d\)|P\(max\)|P|B)/).map(
    (part, i) => i % 2 ? html("span", {class: part[0]}, part) : part));

const signature = op => [op.inputs.map(o => layout(o.layout)), "→ ", op.outputs.map(o => layout(o.layout))];

function choice(label, options, onChange, first = 0) {
    const select = html("select", {onchange: () => onChange(select.selectedIndex)},
        options.map(text => html("option", {}, text)));
    select.selectedIndex = first;
    onChange(first);
    return options.length > 1 && html("label", {}, `${label} `, select);
}

const reshardsOf = groupBy(plan.reshards, reshard => reshard.tensor);
const reshardSeconds = reshard => reshard.count * sum(reshard.steps, step => step.seconds);
const routeText = reshard => reshard.steps.map(step => `${step.collective}[${step.axes}]`).join(", ");
