function drawOps() {
    const PAGE = 200;
    const rows = plan.ops.map((op, index) => {
        const own = [...op.outputs, ...op.inputs.filter(input => tensors.get(input.tensor).layout)];
        const moves = own.flatMap(operand => reshardsOf.get(operand.tensor) ?? []);
        const words = [op.name, op.type, ...[...op.inputs, ...op.outputs].flatMap(o => [o.tensor, o.layout]), ...moves.map(routeText)];
        return {op, index, moves, moved: sum(moves, reshardSeconds), text: words.join(" ").toLowerCase()};
    });
    const columns = [
        ["#", "number", (a, b) => a.index - b.index],
        ["Name", "", (a, b) => a.op.name.localeCompare(b.op.name, "en", {numeric: true})],
        ["Type", "", (a, b) => a.op.type.localeCompare(b.op.type, "en")],
        ["Layouts", "", (a, b) => a.op.outputs[0].layout.localeCompare(b.op.outputs[0].layout, "en")],
        ["Time a step", "number", (a, b) => b.op.seconds - a.op.seconds],
        ["Reshards", "number", (a, b) => b.moved - a.moved]];
    const body = html("tbody", {});
    const status = html("span", {class: "faint", role: "status"});
    let [order, shown] = [columns[0][2], PAGE];

    function show() {
        const words = search.value.toLowerCase().split(/\s+/);
        const found = rows.filter(row => words.every(word => row.text.includes(word))).sort(order);
        replace(body, found.slice(0, shown).map(({op, index, moves, moved}) => html("tr", {},
            cell("number faint", index), cell("name", op.name), cell("", op.type),
            html("td", {class: "wraps", title: op.inputs.map(input => input.tensor).join("\n")}, signature(op)),
            cell("number", seconds(op.seconds)),
            html("td", {class: "number", title: moves.map(move => `${move.tensor}, ${move.purpose}: ${routeText(move)}`).join("\n")},
                moves.length > 0 && seconds(moved)))));
        replace(status, `${found.length.toLocaleString("en")} of ${counted(rows.length, "op")}, ` +
            seconds(sum(found, row => row.op.seconds)));
        more.hidden = found.length <= shown;
    }

    const search = html("input", {type: "search", "aria-label": "Search the ops",
        placeholder: "Search names, types, layouts and collectives", oninput: () => { shown = PAGE; show(); }});
    const more = html("button", {onclick: () => { shown *= 4; show(); }}, "Show more");
    const sortBy = compare => () => { order = order === compare ? (a, b) => compare(b, a) : compare; show(); };
    section("ops", html("div", {class: "controls"}, search, status),
        html("div", {class: "scroll"}, html("table", {}, html("thead", {}, html("tr", {}, columns.map(([name, kind, compare]) =>
            html("th", {class: kind}, html("button", {onclick: sortBy(compare), title: "Sort"}, name))))), body), more),
        html("p", {}, "Reshards are those of the op's outputs, parameters and inputs from the batch, hidden or not."));
    show();
}
