"""Time and memory of float16 masks of 512 x 512 on their way through evaluation, cv, a blend and a bundle.

It needs about 50 GB of disk for 10,000 rows, in --folder. Memory is the peak of all the command's processes, less the
files that they map and less what a process takes that has only imported torch.
"""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

import foldwise as fw

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from harness import Project

CONFIG = """
from default_config import basic_cfg as cfg

cfg.dataset, cfg.model, cfg.post_process_pipeline, cfg.metric = "ds_discs", "mdl_discs", "pp_discs", "dice"
cfg.train_df, cfg.id_col, cfg.target_cols = "train.csv", "id", ["mask"]
cfg.epochs, cfg.batch_size, cfg.batch_size_val, cfg.batch_size_test = 1, 4, 32, 32
cfg.save_val_data, cfg.trackers, cfg.gpu = False, None, -1
"""
DATASET = """
import torch

class CustomDataset(torch.utils.data.Dataset):
    def __init__(self, df, cfg, aug=None, mode="train"):
        self.df, self.discs = df, df["disc"].to_numpy()

    def __len__(self):
        return len(self.df)

    def __getitem__(self, index):
        return {"disc": self.discs[index]}
"""
# It looks its masks up, so that what is measured is the way that they take.
MODEL = """
import numpy as np
import torch

class Net(torch.nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        logits = torch.from_numpy(np.load("discs.npy"))
        self.register_buffer("masks", (logits + torch.randn(len(logits), 1, 1)).sigmoid().half())

    def forward(self, batch):
        return {"masks": self.masks[batch["disc"]], "loss": self.weight**2}
"""
POSTPROCESS = """
import foldwise as fw

def post_process_pipeline(cfg, val_data, val_df):
    return val_df[["id"]].assign(mask=fw.array_column(cfg, (mask.half() for mask in val_data["masks"])))
"""


def lay_out(project: Project, rows: int) -> None:
    for name, text in [
        ("configs/cfg_discs.py", CONFIG),
        ("data/ds_discs.py", DATASET),
        ("models/mdl_discs.py", MODEL),
        ("postprocess/pp_discs.py", POSTPROCESS),
    ]:
        project.write(name, text)
    y, x = np.mgrid[:512, :512]
    logits = np.array([(40 + 4 * disc - np.hypot(y - 200 - 5 * disc, x - 256)) / 4 for disc in range(16)], "f4")
    np.save("discs.npy", logits)
    codes = [fw.rle_encode(disc > 0) for disc in logits]
    table = pd.DataFrame({"id": range(rows + 8), "disc": np.arange(rows + 8) % 16})
    table["mask"] = [codes[disc] for disc in table["disc"]]
    table.assign(fold=np.where(table["id"] < rows, 0, -1)).to_csv("train.csv", index=False)
    table[["id", "disc"]][:rows].to_csv("test.csv", index=False)
    table[["id"]][:rows].assign(mask="1 1").to_csv("sample.csv", index=False)


def unmapped_megabytes(process: psutil.Process) -> float:
    with contextlib.suppress(psutil.Error):
        memory = process.memory_info()
        return (memory.rss - memory.shared) / 1e6
    return 0


def measure(*argv: str) -> tuple[float, float]:
    """Seconds by the clock, and the peak memory."""
    os.sync()
    started = time.perf_counter()
    process = psutil.Popen([sys.executable, *argv], stdout=subprocess.DEVNULL)
    peak = 0.0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(map(unmapped_megabytes, [process, *process.children(recursive=True)])))
        time.sleep(0.05)
    if process.returncode:
        raise SystemExit(f"{argv} ended with status {process.returncode}.")
    return time.perf_counter() - started, peak


def seconds_to_copy(files: list[str]) -> float:
    """Until they are on the disk, as a blend's files are when it ends."""
    os.sync()
    started = time.perf_counter()
    for number, file in enumerate(files):
        shutil.copyfile(file, f"copy{number}")
    os.sync()
    seconds = time.perf_counter() - started
    for number in range(len(files)):
        os.unlink(f"copy{number}")
    return seconds


def run_stages() -> dict[str, tuple[float, float]]:
    train = ["train.py", "-C", "cfg_discs", "--fold", "0"]
    cv = ["-m", "foldwise", "cv", "-C", "cfg_discs"]
    costs = {"evaluation": measure(*train, "--name", "a", "--seed", "0")}
    measure(*train, "--name", "a", "--seed", "1")
    costs["cv's average of two seeds"] = measure(*cv, "--name", "a", "--seeds", "0,1")
    measure(*cv, "--name", "b", "--seeds", "2")
    costs["copying the blend's inputs"] = seconds_to_copy(["output/a/oof.arrays", "output/b/oof.arrays"]), np.nan
    costs["mean blend of two"] = measure(
        "-m", "foldwise", "blend", "output/a", "output/b", "-o", "b", "--method", "mean"
    )
    shutil.rmtree("b")
    measure("-m", "foldwise", "bundle", "output/a", "-o", "bundle", "--no-trial")
    shutil.rmtree("output")
    tables = ["--test_df", "test.csv", "--sample_submission", "sample.csv"]
    costs["a bundle of two runs"] = measure("bundle/predict.py", *tables, "-o", "submission.csv")
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--folder", help="for the scratch files; the temporary folder if unset")
    args = parser.parse_args()
    _, torch_alone = measure("-c", "import time, torch; time.sleep(0.2)")
    sizes = [16, args.rows // 10, args.rows]
    costs = []
    for rows in sizes:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder, contextlib.chdir(folder):
            lay_out(Project(folder, None), rows)
            costs.append(run_stages())

    table = pd.DataFrame(
        {f"s, {rows:,} rows": pd.DataFrame(cost).iloc[0] for rows, cost in zip(sizes, costs, strict=True)}
    )
    start_up, tenth, whole = table.to_numpy().T
    table["ratio, start-up aside"] = (whole - start_up) / (tenth - start_up)
    table["MB beyond torch's"] = pd.DataFrame(costs[-1]).iloc[1] - torch_alone
    print(table.round(1).to_string())
    times_the_copy = costs[-1]["mean blend of two"][0] / costs[-1]["copying the blend's inputs"][0]
    print(f"The blend takes {times_the_copy:.2f} times as long as copying its inputs.")


if __name__ == "__main__":
    main()
