// The timeline and the memory share one axis of time.
const CHART = {width: 1240, left: 76, right: 12, bottom: 22};
const xOf = ns => CHART.left + ns / Math.max(1, data.shown_time) * (CHART.width - CHART.left - CHART.right);

function ticks(most, base) {
    const unit = base ** Math.floor(Math.log(Math.max(1, most / 6)) / Math.log(base));
    const step = unit * [1, 2, 5, 10].find(factor => most / (unit * factor) <= 8);
    return range(Math.floor(most / step) + 1).map(i => i * step);
}

function chart(label, height, ...children) {
    return html("div", {class: "scroll"}, svg("svg",
        {class: "chart", role: "img", "aria-label": label, viewBox: `0 0 ${CHART.width} ${height + CHART.bottom}`},
        ticks(data.shown_time, 10).map(ns => [
            svg("line", {x1: xOf(ns), x2: xOf(ns), y1: 0, y2: height + 4, stroke: "var(--rule)"}),
            svg("text", {x: xOf(ns), y: height + 17, "text-anchor": xOf(ns) > CHART.width - 40 ? "end" : "middle"},
                duration(ns))]),
        children));
}

const axisLabel = (y, text) => svg("text", {x: CHART.left - 8, y: y + 4, "text-anchor": "end"}, text);

function drawTimeline() {
    const MOST_BOXES = 20000;
    const row = Math.max(3, Math.min(26, Math.floor(420 / plan.stages)));
    const isDense = sum(data.stages, stage => stage.turns.length) > MOST_BOXES;
    const boxes = data.stages.map((stage, s) => [
        ...stage.turns.map(([start, length, pass, microBatch, chunk]) => ({
            start, length, s, kind: pass ? "backward" : "compute", label: microBatch + 1,
            opacity: pass === 2 || Math.floor(chunk / plan.stages) % 2 ? 0.6 : 1,
            about: `${["forward", "backward", "weights' gradients"][pass]}, micro-batch ${microBatch + 1}` +
                (plan.interleave > 1 ? `, chunk ${chunk}` : "")})),
        {start: stage.reduce[0], length: stage.reduce[1], s, kind: "traffic", about: "reducing gradients"},
        {start: stage.update[0], length: stage.update[1], s, kind: "optimizer", about: "the update"},
    ]).flat().filter(box => box.length > 0);
    const width = box => xOf(box.start + box.length) - xOf(box.start);
    const drawBox = box => [
        svg("rect", {x: xOf(box.start), y: box.s * row, width: Math.max(0.4, width(box) - 0.6), height: row * 0.9,
            fill: `var(--${box.kind})`, opacity: box.opacity ?? 1},
            svg("title", {}, `stage ${box.s}: ${box.about}, ${duration(box.length)}`)),
        box.label && row >= 14 && width(box) > 16 && svg("text",
            {class: "on", x: xOf(box.start) + width(box) / 2, y: (box.s + 0.45) * row + 4, "text-anchor": "middle"}, box.label)];
    const drawAll = ([kind, all]) => svg("path", {fill: `var(--${kind})`, d: all.map(box =>
        `M${xOf(box.start).toFixed(2)} ${box.s * row}h${width(box).toFixed(2)}v${row * 0.9}h${-width(box).toFixed(2)}z`).join("")});
    const names = {compute: "forward", backward: "backward", traffic: "reducing gradients", optimizer: "update"};
    const kinds = groupBy(boxes, box => box.kind);
    section("timeline",
        html("div", {class: "controls"}, [...kinds.keys()].map(kind => key(kind, names[kind]))),
        chart("Each stage's turns", row * plan.stages, isDense ? [...kinds].map(drawAll) : boxes.map(drawBox),
            range(plan.stages).filter(s => s % Math.ceil(14 / row) === 0).map(s => axisLabel((s + 0.45) * row, `stage ${s}`))),
        html("p", {}, plan.stages === 1 ? "There is no pipeline. " : "Gaps are the bubble. ",
            plan.interleave > 1 && "Shades tell a stage's chunks apart. ",
            plan.schedule === "zero_bubble" && "The paler backward turns make the weights' gradients. ",
            data.shown_micro_batches < plan.accumulation &&
                `This and the memory show a step of ${data.shown_micro_batches} micro-batches. ` +
                `In the real one of ${plan.accumulation}, the middle repeats.`));
}

function drawMemory() {
    const HEIGHT = 220;
    const uses = [["weights", "compute"], ["gradients", "backward"], ["optimizer", "optimizer"],
        ["activations", "traffic"], ["working", "idle"]];
    const holder = html("div", {});
    const legend = html("span", {class: "controls", style: "margin: 0"});
    const show = s => {
        const stage = data.stages[s];
        const columns = stage.live.map(live => [...stage.lasting, ...live]);
        // A limit far above the plan would flatten it.
        const showsLimit = plan.limit_bytes < 8 * plan.peak_bytes;
        const top = 1.1 * Math.max(1, plan.peak_bytes, showsLimit ? plan.limit_bytes : 0);
        const yOf = n => HEIGHT * (1 - n / top);
        const area = use => svg("path", {fill: `var(--${uses[use][1]})`, d: `M${xOf(0)} ${HEIGHT}` + columns.map((column, c) =>
            `V${yOf(sum(column.slice(0, use + 1), n => n)).toFixed(1)}H${xOf(data.shown_time * (c + 1) / columns.length).toFixed(1)}`
        ).join("") + `V${HEIGHT}z`});
        const level = (n, text, stroke, x, anchor) => [
            svg("line", {x1: xOf(0), x2: xOf(data.shown_time), y1: yOf(n), y2: yOf(n), stroke, "stroke-dasharray": "6 4"}),
            svg("text", {x, y: yOf(n) + (anchor === "start" && plan.limit_bytes - n < top / 10 ? 14 : -5), "text-anchor": anchor, style: `fill: ${stroke}`}, `${text} ${bytes(n)}`)];
        const fullest = columns.reduce((most, column) => sum(column, n => n) > sum(most, n => n) ? column : most);
        replace(legend, html("span", {class: "faint"}, "At its highest:"),
            uses.map(([name, kind], use) => key(kind, `${name} ${bytes(fullest[use])}`)));
        replace(holder, chart("A device's memory", HEIGHT, range(uses.length).reverse().map(area),
            ticks(top * 0.95, 2).map(n => axisLabel(yOf(n), bytes(n))),
            level(stage.peak, "allocated", "var(--ink)", xOf(0) + 6, "start"),
            showsLimit ? level(plan.limit_bytes, "limit", "var(--limit)", xOf(data.shown_time), "end")
                : svg("text", {x: xOf(data.shown_time), y: 12, "text-anchor": "end", style: "fill: var(--limit)"},
                    `limit ${bytes(plan.limit_bytes)}, far above`)));
    };
    const fullest = data.stages.findIndex(stage => stage.peak === plan.peak_bytes);
    section("memory",
        html("div", {class: "controls"},
            choice("Stage", data.stages.map((stage, s) => `${s}: ${bytes(stage.peak)}`), show, Math.max(0, fullest)), legend),
        holder, html("p", {}, "What one device has in use. It allocates once, with room for the holes between buffers."));
}
