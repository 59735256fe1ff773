"""Removing the capture device from a `torch.export` program."""

import torch
from torch.export import ExportedProgram
from torch.fx import Node

_aten = torch.ops.aten


def remove_device_references(program: ExportedProgram) -> None:
    """Modify `program` in place, so that it runs on the device of its first input.

    A capture records the device of every tensor that the model creates, and `Module.to` moves
    neither those nor the program's constants.
    """
    graph, signature = program.graph, program.graph_signature
    placeholders = {node.name: node for node in graph.find_nodes(op="placeholder")}
    anchor, first_node = placeholders[str(signature.user_inputs[0])], [*placeholders.values()][-1]

    def move_to_anchor_device(node: Node, position: Node) -> None:
        value, users = node.meta["val"], list(node.users)
        with graph.inserting_before(position.next):
            empty = graph.call_function(
                _aten.new_empty.default, (anchor, [0]), {"dtype": value.dtype}
            )
            moved = graph.call_function(_aten.type_as.default, (node, empty))
        empty.meta["val"], moved.meta["val"] = value.new_empty([0]), value
        for user in users:
            user.replace_input_with(node, moved)

    for node in list(graph.nodes):
        if node.target is _aten._assert_tensor_metadata.default:
            graph.erase_node(node)
        elif node.target is _aten.to.device:
            node.target, node.args, node.kwargs = _aten.to.dtype, (node.args[0], node.args[2]), {}
        elif node.kwargs.get("device") is not None:
            node.kwargs = {key: value for key, value in node.kwargs.items() if key != "device"}
            # A conversion keeps its input's device, and a factory uses the default device.
            if node.target is not _aten.to.dtype_layout:
                move_to_anchor_device(node, node)
    for name in signature.inputs_to_lifted_tensor_constants:
        move_to_anchor_device(placeholders[name], first_node)
    program.graph_module.recompile()
