"""Run every case on this rank, and print how far each ends from one process."""

import json
import warnings

import cases
import model_cases  # noqa: F401  # it adds its cases

import gpupin

if __name__ == "__main__":  # from Python 3.14 on, loader workers import this file
    warnings.simplefilter("ignore")
    job = gpupin.init(timeout=120)
    print(json.dumps({name: cases.gap(train, job) for name, train in cases.CASES.items()}))
