// Stages are one more axis, outside the mesh's own.
function drawMesh() {
    const MOST_DEVICES = 1024;
    const sizes = [plan.stages, ...plan.mesh];
    const devices = plan.stages * devicesOfStage;
    const strides = sizes.map((_, a) => sizes.slice(a + 1).reduce((x, y) => x * y, 1));
    const coordinate = (rank, a) => Math.floor(rank / strides[a]) % sizes[a];
    const leader = (rank, a) => rank - coordinate(rank, a) * strides[a];
    const axisName = a => a ? `axis ${a - 1}` : "stages";
    const axes = range(sizes.length).filter(a => sizes[a] > 1 || (devices === 1 && a === 1));

    // The outermost level in which the two ends of some group differ.
    function linksOf(a) {
        const reach = (sizes[a] - 1) * strides[a];
        for (let l = 0, inside = devices; l < data.levels.length; l++) {
            inside /= data.levels[l].size;
            for (let rank = 0; rank < devices; rank++)
                if (coordinate(rank, a) === 0 && Math.floor(rank / inside) !== Math.floor((rank + reach) / inside))
                    return l;
        }
        return data.levels.length - 1;
    }

    function describe(a) {
        const level = linksOf(a);
        const above = data.levels.length - 1 - level;
        const inner = data.levels.at(-1).size > plan.cluster.devices_per_node ? "domain" : "node";
        const rate = scaled(data.levels[level].bandwidth, 1000, ["B/s", "kB/s", "MB/s", "GB/s", "TB/s"]);
        return html("tr", {}, cell("", axisName(a)), cell("number", sizes[a]), cell("wraps faint",
            above === 0 ? `inside a ${inner}, at ${rate} a device` : above === 1 ? `across ${inner}s, at ${rate} a ${inner}`
                : `across level ${level + 1} of the cluster, at ${rate} a member`));
    }

    const each = plan.cluster.devices_per_node;
    const shown = Math.min(devices, MOST_DEVICES);
    let axis = axes[0];
    const mark = rank => cells.forEach(
        (node, other) => node.classList.toggle("grouped", rank >= 0 && leader(other, axis) === leader(rank, axis)));
    const cells = range(shown).map(rank => html("span", {
        class: "device", onmouseenter: () => mark(rank), onmouseleave: () => mark(-1),
        title: `rank ${rank}, node ${Math.floor(rank / each)}, ` + (plan.stages > 1 ? `stage ${coordinate(rank, 0)}, ` : "") +
            `at (${plan.mesh.map((_, a) => coordinate(rank, a + 1)).join(", ")})`}, rank));
    const paint = index => {
        axis = axes[index];
        cells.forEach((node, rank) => node.style.setProperty("--hue", (215 + 137.5 * coordinate(rank, axis)) % 360));
    };
    section("mesh",
        html("table", {style: "width: auto; margin-bottom: 8px"}, html("tbody", {}, axes.map(describe))),
        choice("Colour ranks by their place along", axes.map(axisName), paint,
            Math.max(0, axes.findIndex(a => strides[a] <= 64))),
        html("div", {class: shown <= 32 ? "nodes few" : "nodes"}, range(Math.ceil(shown / each)).map(
            node => html("div", {class: "node"}, cells.slice(node * each, (node + 1) * each)))),
        html("p", {}, "A box is a node. Point at a rank to see its group along that axis.",
            shown < devices && ` These are the first ${shown.toLocaleString("en")} of ${counted(devices, "rank")}.`));
}
