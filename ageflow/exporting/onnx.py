"""The ONNX format, and running it in onnxruntime."""

import torch
from torch import Tensor, nn

from ageflow.errors import AgeflowError
from ageflow.exporting.interface import DYNAMIC_AXES, Interface, Runner
from ageflow.exporting.pt2 import capture_program

# The first opset with the current GridSample.
_OPSET = 20
# Protocol Buffers' limit for one file.
_MAX_BYTES = 2**31


def serialize_model(model: nn.Module, interface: Interface) -> bytes:
    """Serialize `model` with the signature `interface`."""
    try:
        import onnxruntime  # noqa: F401  (Verification needs it.)
        from onnxscript import ir
    except ImportError as error:
        raise AgeflowError(
            f"ONNX needs {error.name}: install ageflow with its extra, as ageflow[onnx]"
        ) from error
    if sum(tensor.nbytes for tensor in model.state_dict().values()) >= _MAX_BYTES:
        raise AgeflowError("one ONNX file holds at most 2 GB, and the model is larger: use pt2")
    program = torch.onnx.export(
        capture_program(model, interface),
        input_names=list(interface.inputs),
        output_names=interface.outputs,
        opset_version=_OPSET,
        verbose=False,
    )
    assert program is not None
    graph = program.model.graph
    shape, axes = graph.inputs[0].shape or (), DYNAMIC_AXES[next(iter(interface.inputs))]
    program.rename_axes({str(shape[index]): axis for index, axis in axes.items()})
    # Node metadata can contain local source paths.
    ir.passes.common.ClearMetadataAndDocStringPass()(program.model)
    program.model.metadata_props.update(interface.extra_files)
    content: bytes = program.model_proto.SerializeToString()
    return content


def load_runner(content: bytes) -> Runner:
    """Return a function that runs the serialized model `content` on the CPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def run_session(*inputs: Tensor) -> list[Tensor]:
        feed = {node.name: x.numpy() for node, x in zip(session.get_inputs(), inputs, strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, feed)]

    return run_session


def format_load_example(path: str) -> str:
    """Return the lines that load the file at `path`."""
    return f"""Load it in Python:
    import onnxruntime
    session = onnxruntime.InferenceSession({path!r})"""
