"""ONNX, by torch's exporter and onnxruntime's quantiser."""

import logging
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from tunestream.errors import InputError, import_extra
from tunestream.tasks.task import Task

_USE = """```python
from onnxruntime import InferenceSession
from transformers import AutoProcessor

session, processor = InferenceSession("model.onnx"), AutoProcessor.from_pretrained(".")
[{}] = session.run(None, dict(processor({}, return_tensors="np")))
```

{}"""


class Onnx:
    runtime, weights, use = "onnxruntime", "model.onnx*", ""

    def __init__(self, folder: Path, quantize: str | None, load: Callable[[], Task]) -> None:
        if quantize not in (None, "int8"):
            raise InputError(f'--quantize: got "{quantize}". For ONNX, give int8 or leave it out.')
        for module in ("onnxruntime", "onnxscript"):
            import_extra(module, "onnx", "--format onnx")
        self.folder, self.file, self.quantize, self.load = folder, folder / "model.onnx", quantize, load

    def convert(self) -> None:
        """Replace the weights in the folder. The graph takes what the saved processor gives."""
        from onnx_ir.passes.common import ClearMetadataAndDocStringPass

        task = self.load()
        graph = task.graph()
        for entry in self.folder.iterdir():
            if entry.is_dir() or ".safetensors" in entry.name or entry.name == "modules.json":
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        # Tracing would fix a size of 1, and skip a mask that hides nothing.
        if "pixel_values" in graph.processor.model_input_names:
            sample, arguments = graph.processor([Image.new("RGB", (64, 64))] * 2), "images"
        else:
            sample = graph.processor(["a", "a b c d"], padding=True)
            arguments = "texts, padding=True, truncation=True"
        inputs = {name: task.base.tensor(np.array(v)) for name, v in {**sample, **graph.inputs}.items()}

        class Traced(torch.nn.Module):
            def forward(self, values: list[torch.Tensor]) -> Any:
                return graph.compute(**dict(zip(inputs, values, strict=True)))

        (traced := Traced()).add_module("model", graph.model)
        axes = [{2: {0: "batch", 1: "tokens"}, 4: {0: "batch"}}.get(v.dim(), {}) for v in inputs.values()]
        names: Any = {"input_names": [*inputs], "output_names": [graph.output], "dynamic_shapes": (axes,)}
        with _explained():
            program: Any = torch.onnx.export(traced.eval(), ([*inputs.values()],), verbose=False, **names)
            ClearMetadataAndDocStringPass()(program.model)  # Each node has its traceback, with folders.
            program.save(self.file)
            if self.quantize:
                _quantise(self.file)
        self.use = _USE.format(graph.output, arguments, graph.note)

    @contextmanager
    def running(self, task: Task) -> Iterator[Any]:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(self.file, options, ["CPUExecutionProvider"])

        def run(**inputs: torch.Tensor) -> torch.Tensor:
            zeros = torch.zeros_like(next(iter(inputs.values())))  # The token types of single texts.
            arrays = {each.name: inputs.get(each.name, zeros).cpu().numpy() for each in session.get_inputs()}
            return task.base.tensor(session.run(None, arrays)[0])

        task.stand_in(run)
        yield task.base


def _quantise(file: Path) -> None:
    """Weights get 7 bits, since sums of 8 overflow on x86 without VNNI, where the file may be taken."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model: Any = onnx.load(file)
    del model.graph.value_info[:]  # The quantiser transposes some weights, and would trip over their shapes.
    is_large = (data := file.with_name("model.onnx.data")).exists()
    data.unlink(missing_ok=True)
    quantize_dynamic(model, file, per_channel=True, reduce_range=True, use_external_data_format=is_large)


@contextmanager
def _explained() -> Iterator[None]:
    """Both libraries log advice for their own developers. Where that is to the root, it gets a handler."""
    handlers = logging.root.handlers[:]
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise InputError(f"torch can't export this model to ONNX: {cause}\nUse --merge.") from None
    finally:
        logging.disable(logging.NOTSET)
        logging.root.handlers[:] = handlers
