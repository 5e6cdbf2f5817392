PRICES = {"A-1": 40}
