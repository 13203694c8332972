"""Write the synthetic tables of the example configs: python examples/data/generate.py"""

from pathlib import Path

import numpy as np
import pandas as pd

ROW_COUNT = 1500


def sample_flags(rng, logits):
    return rng.random(len(logits)) < 1 / (1 + np.exp(-logits))


def create_customers(rng):
    """Return subscribers, of whom about one in nine leaves."""
    plan = rng.choice(["basic", "plus", "premium"], ROW_COUNT, p=[0.5, 0.3, 0.2])
    fee = pd.Series(plan).map({"basic": 12, "plus": 25, "premium": 48}) * rng.uniform(
        0.7, 1.3, ROW_COUNT
    )
    tenure_days, tickets = rng.integers(1400, size=ROW_COUNT), rng.poisson(1.2, ROW_COUNT)
    hours, has_autopay = rng.gamma(2, 6, ROW_COUNT), rng.random(ROW_COUNT) < 0.6
    logits = 1.4 * tickets + 3 * (tenure_days < 200) - 2 * has_autopay - 0.3 * hours + fee / 20 - 3
    return pd.DataFrame(
        {
            "customer_id": [f"C{number}" for number in rng.permutation(ROW_COUNT) + 1000],
            "signup_date": np.datetime64("2025-01-01") - tenure_days,
            "plan": plan,
            "region": rng.choice(["north", "south", "east", "west", ""], ROW_COUNT),
            "monthly_fee": fee.round(2),
            "hours_used": np.where(rng.random(ROW_COUNT) < 0.05, np.nan, hours.round(1)),
            "support_tickets": tickets,
            "autopay": np.where(has_autopay, "yes", "no"),
            "churned": np.where(sample_flags(rng, logits), "yes", "no"),
        }
    )


def create_machines(rng):
    """Return sensor readings, each with any number of three faults."""
    model = rng.choice(["A1", "B2", "C3"], ROW_COUNT)
    temperature, vibration = rng.normal(70, 9, ROW_COUNT), rng.gamma(3, 1, ROW_COUNT)
    pressure, load = rng.normal(5, 0.8, ROW_COUNT), rng.uniform(0.2, 1, ROW_COUNT)
    logits = {
        "overheating": 0.6 * (temperature - 82) + 6 * (load - 0.6),
        "worn_bearing": 2.5 * (vibration - 5.5) + 3 * (model == "B2"),
        "leak": 7 * (3.7 - pressure),
    }
    readings = {"temperature": temperature, "vibration": vibration, "pressure": pressure}
    faults = {name: sample_flags(rng, values).astype(int) for name, values in logits.items()}
    return pd.DataFrame({"model": model, **readings, "load": load, **faults}).round(2)


if __name__ == "__main__":
    for name, create_table in (("customers", create_customers), ("machines", create_machines)):
        table = create_table(np.random.default_rng(0))
        table.to_csv(Path(__file__).with_name(f"{name}.csv"), index=False)
