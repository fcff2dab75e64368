function drawSummary() {
    const {model, cluster} = plan;
    const figure = (label, value, about) => html("div", {class: "figure"}, label, html("b", {}, value), about);
    const gap = Math.ceil(100 * (plan.step_seconds / plan.search_bound_seconds - 1));
    const rate = model.global_batch / plan.step_seconds;
    const amount = n => n.toLocaleString("en", {maximumSignificantDigits: n < 100 ? 3 : undefined, maximumFractionDigits: 0});
    const counts = [[plan.active_parameter_count, "active"], [plan.trainable_parameter_count, "trainable"]]
        .filter(([n]) => n < plan.parameter_count).map(([n, kind]) => `${amount(n)} ${kind}`);
    document.title = `${model.type}: sbp plan`;
    section("summary",
        html("h1", {}, `${model.type}, ${counted(plan.parameter_count, "parameter")}`,
            counts.length > 0 && ` (${counts.join(", ")})`,
            model.precision && ` in ${model.precision}`, model.fp8 === true && " with fp8 products"),
        html("p", {class: "scheme"}, !plan.degrees && "No standard scheme; nearest to ", plan.scheme.text),
        html("p", {}, `${parallelText(plan)}, on ${counted(cluster.nodes, "node")} of ` +
            `${cluster.devices_per_node} ${cluster.device}`),
        plan.scheme.departures.map(line => html("p", {class: "departure"}, `Departs: ${line}`)),
        plan.fewer_nodes && html("p", {class: "warning"}, "Fewer nodes are faster: a step takes " +
            `${seconds(plan.fewer_nodes.step_seconds)} with cluster.nodes=${plan.fewer_nodes.nodes}`),
        data.warnings.split("\n").filter(Boolean).map(line => html("p", {class: "warning"}, line)),
        html("div", {class: "figures"},
            figure("Predicted step", seconds(plan.step_seconds),
                rate > 0 && `${rate.toFixed(rate < 100 ? 2 : 0)} samples a second`),
            plan.tokens_per_second ? figure("Tokens a second", amount(plan.tokens_per_second), `MFU ${percent(plan.mfu, 1)}`)
                : figure("MFU", percent(plan.mfu, 1)),
            plan.days && figure("The whole run", `${amount(plan.days)} days`,
                `${amount(plan.gpu_hours)} GPU-hours` + (plan.cost ? `, costing ${amount(plan.cost)}` : "")),
            figure("Communication that is not hidden", percent(plan.communication_seconds, plan.step_seconds),
                `${seconds(plan.communication_seconds)}; ${seconds(plan.hidden_seconds)} more is hidden`),
            figure("Memory a device", bytes(plan.peak_bytes), `of ${bytes(plan.limit_bytes)} usable`),
            plan.search_bound_seconds > 0 && figure("Gap", `at most ${gap}%`,
                `nothing that was searched can beat ${seconds(plan.search_bound_seconds)}`)),
        plan.more_nodes && html("table", {}, header(">Nodes", ">Step", ">GPU-hours"),
            html("tbody", {}, plan.more_nodes.map(row => html("tr", {}, cell("number", amount(row.nodes)),
                cell("number", seconds(row.step_seconds)), cell("number", amount(row.gpu_hours)))))));
}

function drawTime() {
    const MOST_ROWS = 13;
    const step = plan.step_seconds * 1e9;
    const passes = ["forward", "backward"];
    const rows = [...groupBy(data.expenses, e => passes.includes(e.work) ? e.name
        : e.work === "reshard" ? e.name : e.work)].map(([name, all]) => ({
        name, time: sum(all, e => e.time), hidden: sum(all, e => e.hidden),
        kind: all[0].work === "reshard" ? "traffic" : "compute"}));
    if (plan.stages > 1)
        rows.push({name: "pipeline bubble", time: plan.bubble_seconds * 1e9, hidden: 0, kind: "idle"});
    rows.sort((a, b) => b.time + b.hidden - a.time - a.hidden);
    const rest = rows.length > MOST_ROWS + 1 ? rows.splice(MOST_ROWS) : [];
    if (rest.length)
        rows.push({name: `${rest.length} others`, time: sum(rest, r => r.time), hidden: sum(rest, r => r.hidden), kind: "idle"});
    const most = largest(rows, row => row.time + row.hidden);
    const totals = [["compute", "compute", plan.compute_seconds], ["communication", "traffic", plan.communication_seconds],
        ["bubble", "idle", plan.bubble_seconds]].filter(([, , time]) => time > 0);
    section("time",
        bar(totals.map(([, kind, time]) => [time / plan.step_seconds, kind]), "whole"),
        html("div", {class: "controls"}, totals.map(([name, kind, time]) => key(kind, `${name} ${seconds(time)}`))),
        html("div", {class: "scroll"}, html("table", {}, header("", ">Time", ">Share", "", ">Hidden"),
            html("tbody", {}, rows.filter(row => row.time + row.hidden > 0).map(row => html("tr", {"data-ns": row.time},
                cell("name", row.name), cell("number", duration(row.time)), cell("number faint", percent(row.time, step)),
                cell("bars", bar([[row.time / most, row.kind], [row.hidden / most, "traffic", "pale"]])),
                cell("number faint", row.hidden > 0 && duration(row.hidden))))))),
        html("p", {}, plan.stages > 1 && `As the busiest stage, ${data.busiest}, spends a step. `,
            "Ops count forward and backward. Brackets hold mesh axes, and hidden traffic runs under the compute."));
}

function drawRivals() {
    const baselines = groupBy(Object.entries(plan.hand_plans), ([name, baseline]) => baseline.same_as ?? name);
    const rows = [{name: "this plan", ...plan},
        ...[...baselines.values()].map(same => ({name: same.map(([name]) => name).join(", "), ...same[0][1]})),
        ...plan.runners_up.map(other => ({name: "runner-up", ...other}))];
    const most = largest(rows, row => row.step_seconds ?? 0);
    const figures = (row, i) => [
        cell("number", seconds(row.step_seconds)),
        cell("number", `${(row.step_seconds / plan.step_seconds).toFixed(2)}x`),
        cell("bars", bar([[row.step_seconds / most, i ? "idle" : "compute"]])),
        row.peak_bytes > plan.limit_bytes ? cell("number over", `${bytes(row.peak_bytes)}, does not fit`)
            : cell("number", bytes(row.peak_bytes))];
    section("baselines", html("div", {class: "scroll"}, html("table", {}, header("", ">Step", "", "", ">Memory"),
        html("tbody", {}, rows.map((row, i) => [
            html("tr", {class: i ? "" : "chosen"}, cell("", row.name),
                row.refusal ? html("td", {colspan: 4, class: "wraps faint"}, `no plan: ${row.refusal}`) : figures(row, i)),
            i > 0 && row.scheme && html("tr", {}, cell(""), html("td", {colspan: 4, class: "wraps faint"}, row.scheme))])))));
}
