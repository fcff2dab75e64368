"""One of 4 ranks that run an exported OneFlow module as its comment says. It checks each shard, and
that nn.Graph can gather it. The arguments are the plan and the module."""

import json
import re
import sys
from pathlib import Path

import numpy
import oneflow as flow


def shard_of(whole, layout, ranks):
    """None on a rank of another stage."""
    places = numpy.argwhere(numpy.array(ranks) == flow.env.get_rank())
    if not len(places):
        return None
    for sbp, size, index in zip(layout, numpy.shape(ranks), places[0], strict=True):
        for dim in range(whole.ndim):
            if sbp == flow.sbp.split(dim):
                whole = numpy.array_split(whole, size, dim)[index]
    return whole


class Gather(flow.nn.Graph):
    def build(self, *tensors):
        return [t.to_global(sbp=[flow.sbp.broadcast] * len(t.sbp)) * 1 for t in tensors]


def main(plan_path, module_path):
    plan, text = json.loads(Path(plan_path).read_text()), Path(module_path).read_text()
    code = {}
    exec(text, code)
    *steps, last = re.findall("^#     (.*)", text, re.MULTILINE)
    cases = [(n, plan["parameters"][n]["shape"], own) for n, own in code["PARAMETERS"].items()]
    cases += [(name, *entry) for name, entry in code.get("BY_HEADS", {}).items()]
    kinds = {}
    for name, shape, layout in cases:
        whole = numpy.arange(numpy.prod(shape), dtype="float32").reshape(shape)
        own = code | {"name": name, "weight": flow.tensor(whole), "PARAMETERS": {name: layout}}
        exec("\n".join(steps), own)
        placed = eval(last, own)
        assert tuple(placed.shape) == whole.shape, (name, placed.shape)
        expected = shard_of(whole, layout, code["RANKS"][plan["parameters"][name]["stage"]])
        local = placed.to_local().numpy()
        if expected is not None:
            numpy.testing.assert_array_equal(local, expected, name)
        kinds[placed.placement, placed.sbp, whole.shape] = placed, whole
    tensors, wholes = zip(*kinds.values(), strict=True)
    for gathered, whole in zip(Gather()(*tensors), wholes, strict=True):
        if gathered.to_local().numel():
            numpy.testing.assert_array_equal(gathered.to_local().numpy(), whole)
    print(f"rank {flow.env.get_rank()}: {len(cases)} tensors lie as exported")


if __name__ == "__main__":
    main(*sys.argv[1:])
