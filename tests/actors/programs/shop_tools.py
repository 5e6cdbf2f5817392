from greenroom import tool


@tool(resources={"till": 1})
def price(order_id: str) -> dict:
    import ray
    from shop.prices import PRICES

    return {"price": PRICES[order_id], "node": ray.util.get_node_ip_address(), "file": __file__}
