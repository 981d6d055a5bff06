"""Serves the test models on KServe. Run it with an HTTP and a gRPC port."""

import sys
from unittest.mock import patch

import uvicorn
from grpc.aio._server import Server

HTTP_PORT, GRPC_PORT = int(sys.argv.pop(1)), int(sys.argv.pop(1))  # before KServe parses them

import kserve  # noqa: E402


class Model(kserve.Model):
    def __init__(self, name, inputs, outputs, compute):
        super().__init__(name)
        self.ready, self.inputs, self.outputs, self.compute = True, inputs, outputs, compute

    async def get_input_types(self):
        return self.inputs

    async def get_output_types(self):
        return self.outputs

    async def predict(self, request, headers=None, response_headers=None):
        outputs = []
        for declared, given in zip(self.outputs, request.inputs, strict=True):
            array = self.compute(given.as_numpy())
            output = kserve.InferOutput(declared["name"], list(array.shape), declared["datatype"])
            # Unless they are binary, gRPC sends the values as typed contents.
            output.set_data_from_numpy(array, binary_data=self.name == "echo")
            outputs.append(output)
        return kserve.InferResponse(
            request.id or "1",
            self.name,
            outputs,
            use_binary_outputs=request.use_binary_outputs,
            requested_outputs=request.request_outputs,
        )


def tensors(width, suffix="", **kinds):
    return [
        {"name": n + suffix, "datatype": kind, "shape": [-1, width]} for n, kind in kinds.items()
    ]


def main():
    kinds = {"ids": "INT64", "half": "FP16", "flag": "BOOL", "text": "BYTES"}
    models = [
        Model("swap", tensors(2, x="FP32"), tensors(2, logits="FP32"), lambda x: x[:, ::-1].copy()),
        Model("undeclared", [], [], None),
        Model("echo", tensors(1, **kinds), tensors(1, "_out", **kinds), lambda x: x),
    ]
    # KServe has no setting for its addresses, and would listen on every interface.
    configure, listen = uvicorn.Config.__init__, Server.add_insecure_port

    def configure_loopback(self, *args, **options):
        configure(self, *args, **options | {"host": "127.0.0.1"})

    with (
        patch.object(uvicorn.Config, "__init__", configure_loopback),
        patch.object(Server, "add_insecure_port", lambda s, _: listen(s, f"127.0.0.1:{GRPC_PORT}")),
    ):
        kserve.ModelServer(http_port=HTTP_PORT, grpc_port=GRPC_PORT, workers=1).start(models)


if __name__ == "__main__":
    main()
