import cv2
import torch
from torch.utils.data import Dataset

from utils import get_logger

tr_collate_fn = None
val_collate_fn = None


def batch_to_device(batch, device):
    return {key: batch[key].to(device) for key in batch}


class CustomDataset(Dataset):
    def __init__(self, df, cfg, aug, mode="train"):
        self.cfg, self.aug, self.mode = cfg, aug, mode
        self.df = df[df["blurry"] == 0].copy()
        if mode == "test":
            self.df[cfg.classes] = 0
        self.labels = self.df[cfg.classes].values
        get_logger(cfg).info("%s: %d sharp images", mode, len(self.df))

    def __len__(self):
        return len(self.df)

    def __getitem__(self, idx):
        img = cv2.imread(f"{self.cfg.data_folder}{self.df.iloc[idx]['image_id']:04d}{self.cfg.suffix}")
        if self.aug:
            img = self.aug(image=img)["image"]
        return {"input": torch.tensor(img).permute(2, 0, 1) / 255, "target": torch.tensor(self.labels[idx]).float()}
