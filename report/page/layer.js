// A part of the graph is drawn as rows in the order in which they run, with each tensor as a line
// in a lane of its own. A row is an op, a tensor that comes from elsewhere, or a reshard.

// Ops in a run with the same layer; a long run is cut, to keep the drawing small.
function partsOfGraph() {
    const MOST_OPS = 150;
    const parts = [];
    for (const op of plan.ops) {
        const last = parts.at(-1);
        if (last && last.layer === op.layer && last.ops.length < MOST_OPS)
            last.ops.push(op);
        else
            parts.push({layer: op.layer, ops: [op]});
    }
    return parts;
}

// A tensor goes from its producer to where it is kept, then to its hub, and from there to each consumer.
function rowsOf(ops) {
    const rows = [];
    const taps = new Map(); // by tensor: where its consumers draw from
    const add = (row, layout) => ({row: rows.push(row) - 1, layout});

    function move(name, from, to) {
        const move = (reshardsOf.get(name) ?? []).find(
            own => own.purpose === "forward" && own.from === from.layout && own.to === to);
        return move ? add({move, name, from: [from.row]}, to) : from;
    }

    function settle(name, source) {
        const {kept, hub} = tensors.get(name);
        taps.set(name, move(name, move(name, source, kept), hub));
    }

    function supply({tensor: name, layout: wanted}) {
        if (!taps.has(name)) {
            const {layout: stored, kept, hub} = tensors.get(name);
            const first = stored ?? hub ?? kept ?? producedAs.get(name);
            const source = add({name, first, from: []}, first);
            taps.set(name, stored ? move(name, source, hub) : source);
        }
        return move(name, taps.get(name), wanted).row;
    }

    for (const op of ops) {
        const {row} = add({op, name: op.name, from: op.inputs.map(supply)});
        for (const output of op.outputs)
            settle(output.tensor, {row, layout: output.layout});
    }
    return rows;
}

const producedAs = new Map(plan.ops.flatMap(op => op.outputs.map(output => [output.tensor, output.layout])));

// A row takes the first lane that is free, and keeps it down to its last consumer.
function drawEdges(rows) {
    const [STEP, LANE] = [26, 14];
    const lastUse = rows.map((_, i) => i);
    rows.forEach((row, i) => row.from.forEach(source => lastUse[source] = i));
    const busyUntil = [];
    rows.forEach((row, i) => {
        const free = busyUntil.findIndex(until => until <= i);
        row.lane = free < 0 ? busyUntil.length : free;
        busyUntil[row.lane] = lastUse[i];
    });
    const x = row => 8 + row.lane * LANE;
    const y = i => (i + 0.5) * STEP;
    rows.forEach((row, i) => row.edges = row.from.map(source => svg("path", {d:
        `M${x(rows[source])} ${y(source)}V${y(i) - STEP / 2}Q${x(rows[source])} ${y(i)} ${x(row)} ${y(i)}`})));
    return svg("svg", {width: 10 + busyUntil.length * LANE, height: rows.length * STEP, "aria-hidden": true},
        rows.map(row => row.edges),
        rows.map((row, i) => svg("circle", {cx: x(row), cy: y(i), r: 4.5,
            stroke: `var(--${row.move ? "traffic" : row.op ? "compute" : "idle"})`, "stroke-width": 2,
            fill: `var(--${row.move ? "traffic" : row.op ? "compute" : "card"})`})));
}

// The dotted prefix that all names share.
function sharedPrefix(names) {
    const parts = names[0].split(".").slice(0, -1);
    while (parts.length && !names.every(name => name.startsWith(`${parts.join(".")}.`)))
        parts.pop();
    return parts.length ? `${parts.join(".")}.` : "";
}

function drawRow(row, prefix) {
    const {op, move, name} = row;
    const tensor = tensors.get(name);
    const short = name.startsWith(prefix) ? name.slice(prefix.length) : name;
    const later = (reshardsOf.get(name) ?? []).filter(other => other.purpose !== "forward");
    const light = on => () => row.edges.forEach(edge => edge.classList.toggle("lit", on));
    const attributes = {class: move ? "reshard" : op ? "op" : "source", onmouseenter: light(true), onmouseleave: light(false)};
    if (move)
        return html("tr", attributes, cell("name", short), html("td", {class: "route", colspan: 2}, routeText(move)),
            cell("number", seconds(reshardSeconds(move))), cell(""), cell("rest", layout(move.from), "→ ", layout(move.to)));
    const layouts = cell("rest", op ? signature(op) : layout(row.first));
    layouts.title = layouts.textContent;
    return html("tr", attributes, html("td", {class: "name", title: name}, short),
        cell("", op ? op.type : isParameter(name) ? "parameter" : tensor.layout ? "input" : "from before"),
        cell("faint", tensor.shape.join("×")), cell("number", op && seconds(op.seconds)),
        html("td", {class: "number", title: later.map(
            other => `${other.purpose}: ${other.from} → ${other.to} by ${routeText(other)}`).join("\n")},
            later.length > 0 && seconds(sum(later, reshardSeconds))),
        layouts);
}

function drawLayer() {
    const parts = partsOfGraph();
    const holder = html("div", {class: "graph scroll"});
    const note = html("span", {class: "faint"});
    const label = part => part.layer === undefined ? `from ${part.ops[0].name}`
        : `layer ${part.layer}: ${sharedPrefix(part.ops.map(op => op.name)).slice(0, -1)}`;
    const show = index => {
        const {ops, layer} = parts[index];
        const rows = rowsOf(ops);
        const prefix = sharedPrefix(ops.map(op => op.name));
        const stage = plan.boundaries.filter(boundary => boundary <= layer).length % plan.stages;
        replace(holder, drawEdges(rows), html("table", {},
            header("Name", "Is", "Shape", ">Time a step", ">Later", "Layouts"),
            html("tbody", {}, rows.map(row => drawRow(row, prefix)))));
        replace(note, counted(rows.filter(row => row.move).length, "reshard"), " in the forward pass",
            layer !== undefined && [`; recomputation: ${plan.recompute[layer]}`, plan.stages > 1 && `; stage ${stage}`]);
    };
    section("layer",
        html("div", {class: "controls"},
            choice("Show", parts.map(label), show, Math.max(0, parts.findIndex(part => part.layer !== undefined))), note),
        holder,
        html("p", {}, "A layout has an entry for each mesh axis: S(d) splits dimension d, B is a copy, and P a term of a sum. " +
            "Later is the tensor's reshards for backward, gradients and the optimizer; point at one for its routes."));
}
