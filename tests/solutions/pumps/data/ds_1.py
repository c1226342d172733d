import torch


class CustomDataset(torch.utils.data.IterableDataset):
    def __init__(self, df, cfg, aug=None, mode="train"):
        self.df, self.cfg = df, cfg

    def __iter__(self):
        for _, row in self.df.iloc[self.cfg.rank :: self.cfg.world_size].iterrows():
            readings = torch.tensor([row[name] for name in self.cfg.sensors])
            yield {"pump": row["pump"], "input": readings.float(), "target": float(row.get("broken", 0))}
