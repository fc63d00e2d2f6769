"""Changes to a model that mislead a careless pass, and that stock ORT's answers survive."""

from helpers import declare
from ort_recurrent.compiler.graph.model_files import graphs_in


def rename(graph, old, new):
    """Rename a value of the graph, in its subgraphs too."""
    for each in graphs_in(graph):
        for port in (*each.input, *each.output, *each.value_info):
            port.name = new if port.name == old else port.name
        for node in each.node:
            node.input[:] = [new if name == old else name for name in node.input]


def shadow_names(model, rng):
    """Name the bodies' inputs after inputs of the model that they do not read."""
    for body in list(graphs_in(model.graph)):
        if body is model.graph:
            continue
        read = {name for each in graphs_in(body) for node in each.node for name in node.input}
        free = [port.name for port in model.graph.input if port.name not in read]
        for port, name in zip(body.input[::-1], rng.permutation(free), strict=False):
            rename(body, port.name, str(name))


def add_stale_shapes(model, shapes):
    """Declare the shapes, by value name, that an exporter saw on its one example."""
    model.graph.value_info.extend(declare(name, shape=shape) for name, shape in shapes.items())
