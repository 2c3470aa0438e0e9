import json

import numpy as np


def test_detectors_may_share_one_flag_or_repeat_it(cli, lenet_weights, digits, tmp_path):
    np.savez(tmp_path / "holdout.npz", x=digits[0][:150], y=digits[1][:150])
    np.savez(tmp_path / "test.npz", x=digits[0][1000:1030], y=digits[1][1000:1030])
    status, printed, _ = cli(
        *("compare", "--model", "zoo:lenet5", "--weights", lenet_weights, "--out", tmp_path),
        *("--data", tmp_path / "holdout.npz", "--test", tmp_path / "test.npz", "--setting", "aware"),
        *("--detector", "softmax", "kd", "--detector", "hamper:halfspaces=50", "--float"),
        *("--suite", "none", "--attack", "fgsm:eps=0.3", "--no-adaptive", "--no-report"),
    )
    results = json.loads((tmp_path / "results.json").read_text())
    assert (status, results["setting"], results["rounded"]) == (0, "aware", False)
    assert results["guards"].keys() == {"softmax", "kd", "hamper:halfspaces=50"}
    assert printed.count("Stops") == 3
    mean = results["guards"]["kd"]["groups"]["all"]["mean"]
    assert f"{100 * mean['auroc']:.1f} (" in printed.partition("mean AUROC (FPR@95)")[2]
