"""OpenVINO's logits for each row of a file of token ids, each in one pass."""

import argparse
import json
from pathlib import Path

import numpy as np
import openvino


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("properties", type=json.loads)
    parser.add_argument("tokens", type=np.load)
    parser.add_argument("output")
    args = parser.parse_args()
    model = openvino.Core().compile_model(args.model / "openvino_model.xml", "CPU", args.properties)
    logits = []
    for row in args.tokens[:, None]:
        inputs = {
            "input_ids": row,
            "attention_mask": np.ones_like(row),
            "position_ids": np.arange(row.size)[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        logits.append(model.create_infer_request().infer(inputs)["logits"][0])
    np.save(args.output, logits)


if __name__ == "__main__":
    main()
