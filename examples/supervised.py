"""Learn machines' damage over several epochs, add grades that come afterwards, and predict for a new machine.

Start `bptt serve`, then: python examples/supervised.py
"""

import numpy as np

from bptt_client import Client

MODEL, MACHINES, STEPS = "machines", 200, 10

wear = np.random.default_rng(0).uniform(size=(MACHINES, STEPS))
damage, names = wear.cumsum(axis=1), np.array([f"machine {number}" for number in range(MACHINES)])

with Client() as client:
    client.create(MODEL, targets=[], covariates=["wear"], outcomes=["damage", "grade"], categorical=["grade"])

    runs = {"stream": names.repeat(STEPS), "wear": wear.ravel(), "damage": damage.ravel()}
    client.send(MODEL, None, runs, end_sequence=True, epochs=10, wait=True)

    grades = {"stream": names, "grade": np.where(damage[:, -1] > STEPS / 2, "worn", "good")}
    client.send(MODEL, None, grades, wait=True)
    print("Errors:", client.status(MODEL)["metrics"]["damage"])

    predicted = client.predict(MODEL, {"stream": ["new"] * STEPS, "wear": [0.7] * STEPS})["new"]["columns"]
    print(f"A damage of 7 is put at {predicted['damage']['value']:.1f}, and is {predicted['grade']['value']}.")
