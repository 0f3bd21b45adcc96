"""int8 matrix products with requantization, against float32 products and ONNX Runtime."""

import jax.numpy as jnp
import numpy as np

import quant
from benchmarks.harness import Race, in_torch, jitted, normal, peer, tensor

SIZES = [(1024, 1024, 1024), (128, 768, 3072), (1, 4096, 4096), (8, 4096, 4096)]


def onnx_runtime(onnx, ort, a, b, out):
    """QLinearMatMul with constant weights. uint8 on both sides, since u8 x s8 can saturate."""

    def unsigned(codes):
        return (np.asarray(codes, np.int32) + 128).astype(np.uint8)

    stored = [a.scale, unsigned(a.zero_point), unsigned(b.values), b.scale.ravel()]
    stored += [unsigned(b.zero_point).ravel(), out.scale, unsigned(out.zero_point)]
    stored = [onnx.numpy_helper.from_array(np.asarray(v), f"c{i}") for i, v in enumerate(stored)]
    helper = onnx.helper
    node = helper.make_node("QLinearMatMul", ["a", *(c.name for c in stored)], ["y"])
    ports = [[helper.make_tensor_value_info(n, onnx.TensorProto.UINT8, None)] for n in "ay"]
    graph = helper.make_graph([node], "matmul", *ports, stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Not into our turn.
    session, fed = ort.InferenceSession(model.SerializeToString(), options), unsigned(a.values)
    return lambda: (session.run(None, {"a": fed})[0] ^ 128).view(np.int8)


def races():
    onnx, ort, torch = peer("onnx"), peer("onnxruntime"), peer("torch")
    for runtime in ("onnxruntime", "litert_reference"):
        for rows, inner, columns in SIZES:
            x, w = normal(rows, inner), normal(inner, columns, seed=1)
            a = quant.quantize(x, runtime=runtime)
            b = quant.quantize(w, axis=1, symmetric=True, runtime=runtime)
            out = quant.calibrate(x @ w, runtime=runtime)
            contenders = {
                "xops": jitted(lambda a, b, out: quant.matmul(a, b, out=out).values, a, b, out),
                "JAX": jitted(jnp.dot, x, w),
            }
            if torch:
                contenders["PyTorch"] = in_torch(
                    torch, torch.mm, tensor(torch, x), tensor(torch, w)
                )
            if onnx and ort and runtime == "onnxruntime":
                contenders["ONNX Runtime"] = onnx_runtime(onnx, ort, a, b, out)
            name = f"int8 matmul {rows}x{inner}x{columns}, {runtime}"
            yield Race(name, contenders, unlike={"JAX", "PyTorch"})
