// Where the experts run, as the first grouped product has them, and what they cost.
function drawExperts() {
    const MOST_SHOWN = 512;
    const products = plan.ops.filter(op => op.type === "expert_linear");
    if (!products.length)
        return document.getElementById("experts").remove();
    const weights = products[0].inputs[1];
    const count = tensors.get(weights.tensor).shape[0];
    const onAxis = weights.layout.match(/S\(\d\)|P\(max\)|P|B/g);
    const devicesWhere = test => plan.mesh.reduce((all, size, a) => test(onAxis[a]) ? all * size : all, 1);
    const slices = devicesWhere(split => split.startsWith("S") && split !== "S(0)");
    const copies = devicesWhere(split => !split.startsWith("S"));

    // Each axis splits what the one before has left, and the first ranks get the odd experts.
    let shards = [{rank: 0, first: 0, count}];
    plan.mesh.forEach((size, a) => {
        const stride = plan.mesh.slice(a + 1).reduce((x, y) => x * y, 1);
        if (onAxis[a] === "S(0)")
            shards = shards.flatMap(({rank, first, count}) => range(size).map(i => ({
                rank: rank + i * stride, count: Math.floor(count / size) + (i < count % size),
                first: first + i * Math.floor(count / size) + Math.min(i, count % size)})));
    });

    const movesOf = test => sum(plan.reshards.filter(reshard => test(reshard.tensor)), reshardSeconds);
    const stacked = new Set(products.map(op => op.inputs[1].tensor));
    const costs = [["grouped products", "compute", sum(products, op => op.seconds)],
        ["tokens to their experts and back", "traffic", movesOf(name => tensors.get(name)?.density)],
        ["experts' weights and gradients", "traffic", movesOf(name => stacked.has(name))]];
    const most = largest(costs, ([, , time]) => time);
    const facts = plan.model.experts;
    const shown = shards.filter(shard => shard.count && shard.first < MOST_SHOWN);
    section("experts",
        html("p", {}, `${counted(count, "expert")} in a layer`,
            facts && `, of ${counted(facts.width, "unit")} each. A token goes to ${facts.top_k}` +
                (facts.shared_width ? `, and to ${counted(facts.shared_width, "shared unit")}` : ""),
            `. None is dropped. A device runs ${shards[0].count}`, slices > 1 && `, and 1/${slices} of each`, ".",
            facts && shards.length > 1 && ` The fullest is taken to get ${Math.min(facts.imbalance, shards.length)} times the mean.`),
        html("div", {class: "nodes"}, shown.map((shard, i) => html("div", {class: "node"},
            html("span", {class: "owner faint"}, shards.length > 1 ? `rank ${shard.rank}` : "every rank"),
            range(Math.min(shard.count, MOST_SHOWN)).map(e => html("span",
                {class: "expert", style: `--hue: ${(215 + 137.5 * i) % 360}`}, shard.first + e))))),
        html("p", {}, copies > 1 && shards.length > 1 && `This is one of ${copies} such groups of ranks. `,
            count > MOST_SHOWN && `Only the first experts are shown. `,
            plan.stages > 1 ? "Times are of a step, summed over the stages" : "Times are of a step",
            ", and count hidden traffic too."),
        html("table", {}, html("tbody", {}, costs.map(([name, kind, time]) => html("tr", {},
            cell("", name), cell("number", seconds(time)), cell("bars", bar([[time / most, kind]])))))));
}
