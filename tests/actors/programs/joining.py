"""Joins the cluster that RAY_ADDRESS names, with tools from __main__ and from modules beside it."""

import json

from pydantic import BaseModel
from shop_tools import price

from greenroom import Agent, Runner, tool
from greenroom.testing import ScriptedModel, call


class Refund(BaseModel):
    amount: int


@tool(num_gpus=1)
def double(refund: Refund) -> dict:
    import ray

    return {"amount": refund.amount * 2, "node": ray.util.get_node_ip_address(), "gpus": len(ray.get_gpu_ids())}


def script(messages):
    if results := messages[-1].tool_results:
        return json.dumps([result.text for result in results])
    return [call("price", order_id="A-1"), call("double", refund={"amount": 4})]


if __name__ == "__main__":
    print(Runner(Agent("lead", ScriptedModel(script), tools=[price, double])).run_sync("Go").output)
