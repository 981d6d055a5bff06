"""A decoupled model that counts from `first`, and ends as the request's parameters say."""

import json
import threading
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def initialize(self, args):
        self.outputs = json.loads(args["model_config"])["output"]

    def execute(self, requests):
        for request in requests:
            first = pb_utils.get_input_tensor_by_name(request, "first").as_numpy().copy()
            plan = json.loads(request.parameters())
            if plan.get("request_id", request.request_id()) != request.request_id():
                plan["ending"] = "final error"
            arguments = (request.get_response_sender(), first, plan)
            threading.Thread(target=self.run, args=arguments, daemon=True).start()

    def run(self, sender, first, plan):
        count, ending = plan.get("count", 3), plan.get("ending", "empty")
        self.note(plan, "started")
        while "together" in plan and not sender.is_cancelled():
            if Path(plan["journal"]).read_text().count("started") >= plan["together"]:
                break
            time.sleep(0.01)
        for index in range(count):
            time.sleep(plan.get("pause", 0))
            if sender.is_cancelled():
                self.note(plan, f"cancelled {index}")
                sender.send(flags=FINAL)
                return
            if ending == "data" and index == count - 1:
                sender.send(self.chunk(first + index, plan), flags=FINAL)
                return
            sender.send(self.chunk(first + index, plan))
        failure = pb_utils.InferenceResponse(error=pb_utils.TritonError("the ticker broke"))
        if ending == "final error":
            sender.send(failure, flags=FINAL)
            return
        if ending == "error":
            sender.send(failure)
            sender.send(self.chunk(first - 1, plan))
        while ending == "silence" and not sender.is_cancelled():
            time.sleep(0.02)
        self.note(plan, "ended")
        sender.send(flags=FINAL)

    def chunk(self, tick, plan):
        tensors = [pb_utils.Tensor("tick", tick)]
        if len(self.outputs) > 1:
            shape = (*tick.shape[:-1], plan.get("width", 2), 2)
            wave = np.arange(np.prod(shape), dtype=np.float32).reshape(shape) / 3
            tensors.append(pb_utils.Tensor("wave", wave))
        return pb_utils.InferenceResponse(tensors)

    def note(self, plan, line):
        if "journal" in plan:
            with Path(plan["journal"]).open("a") as journal:
                journal.write(line + "\n")
