"""Writes small model files without the frameworks."""

import struct


def varint(number):
    number &= 2**64 - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def message(*fields):
    """Protobuf's wire format, from pairs of a field's number and an integer, a text or bytes."""
    encoded = b""
    for field, value in fields:
        data = value.encode() if isinstance(value, str) else value
        if isinstance(data, int):
            encoded += varint(field << 3) + varint(data)
        else:
            encoded += varint(field << 3 | 2) + varint(len(data)) + data
    return encoded


def onnx_node(op, inputs, output, domain="", **attributes):
    """An attribute is an integer, or a graph."""
    given = [
        message(
            (1, name), *([(3, value), (20, 2)] if isinstance(value, int) else [(6, value), (20, 5)])
        )
        for name, value in attributes.items()
    ]
    names = [(1, name) for name in inputs.split()]
    return (1, message(*names, (2, output), (4, op), (7, domain), *((5, a) for a in given)))


def onnx_record(field, name, shape=None, element=1):
    dims = [(1, message((1 if isinstance(d, int) else 2, d))) for d in shape or ()]
    tensor = message((1, element), *([(2, message(*dims))] if shape is not None else []))
    return (field, message((1, name), (2, message((1, tensor)))))


def onnx_input(name, shape, element=1):
    return onnx_record(11, name, shape, element)


def onnx_output(name, shape=None):
    return onnx_record(12, name, shape)


def onnx_weight(name, shape, location="absent.data", element=1):
    stored = [(13, message((1, "location"), (2, location))), (14, 1)]
    return (5, message(*((1, d) for d in shape), (2, element), (8, name), *stored))


def onnx_integers(name, values):
    return (
        5,
        message((1, len(values)), (2, 7), (8, name), (9, struct.pack(f"<{len(values)}q", *values))),
    )


def onnx_model(*graph):
    return message((1, 8), (7, message(*graph)), (8, message((2, 17))))


def tf_node(name, op, inputs="", **attributes):
    reads = "".join(f'  input: "{tensor}"\n' for tensor in inputs.split())
    given = "".join(
        f'  attr {{ key: "{key}" value {{ {value} }} }}\n' for key, value in attributes.items()
    )
    return f'node {{\n  name: "{name}"\n  op: "{op}"\n{reads}{given}}}\n'


def tf_source(name, op, shape, dtype="DT_FLOAT"):
    dims = " ".join(f"dim {{ size: {extent} }}" for extent in shape)
    return tf_node(name, op, shape=f"shape {{ {dims} }}", dtype=f"type: {dtype}")


def tf_scalar(name, dtype, value):
    return tf_node(name, "Const", value=f"tensor {{ dtype: {dtype} tensor_shape {{}} {value} }}")


def openvino_ir(layers):
    """A layer is its name, type, attributes, the names of its inputs, and its output's shape."""
    names = [layer[0] for layer in layers]
    body = edges = ""
    for index, (name, kind, data, inputs, shape) in enumerate(layers):
        ports = "".join(f'<port id="{p}"/>' for p in range(len(inputs)))
        dims = "".join(f"<dim>{extent}</dim>" for extent in shape)
        output = f'<output><port id="9" precision="FP32">{dims}</port></output>' * (
            kind != "Result"
        )
        body += f'<layer id="{index}" name="{name}" type="{kind}">'
        body += f"<data {data}/><input>{ports}</input>{output}</layer>\n"
        for port, source in enumerate(inputs):
            edges += f'<edge from-layer="{names.index(source)}" from-port="9" '
            edges += f'to-layer="{index}" to-port="{port}"/>\n'
    content = f"<layers>\n{body}</layers><edges>\n{edges}</edges>"
    return f'<?xml version="1.0"?>\n<net version="11">\n{content}</net>\n'
